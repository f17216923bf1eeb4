#include "model/onnx/export_columns.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>

#include "common/job/columns.h"
#include "data/table/cell_values.h"
#include "data/table/times.h"

namespace accrual::onnx {
namespace {

using Names = NodeWriter::Names;

Shape Range(int64_t count) {
  Shape numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Node& AddLookup(const std::string& keys, int64_t absent, NodeWriter& writer) {
  Node& node = writer.Add("LabelEncoder", {keys});
  node.set_domain(kLookupDomain);
  SetInteger(node, "default_int64", absent);
  return node;
}

// Also as programs write them that turn a column of any type into text.
std::map<std::string, int64_t> SpellingsOf(const v1::ColumnEncoding& encoding) {
  std::map<std::string, int64_t> indices;
  for (int i = 0; i < encoding.categories_size(); ++i) indices[encoding.categories(i)] = i;
  Names others = {"True", "TRUE", "False", "FALSE"};
  others.insert(others.end(), kMissingMarks.begin(), kMissingMarks.end());
  for (const std::string& category : encoding.categories()) {
    others.push_back(category + ".0");
    std::ranges::move(SpellingsOfTime(category), std::back_inserter(others));
  }
  for (const std::string& other : others) {
    const auto same = indices.find(CategoryOf({.type = Cell::Type::kText, .text = other}));
    if (same != indices.end()) indices.emplace(other, same->second);
  }
  return indices;
}

std::string OneHot(const v1::ColumnEncoding& encoding, int64_t place, NodeWriter& writer) {
  const std::string text =
      writer.Add("Gather", {"categories", writer.Integers({1}, {place})}, "axis", 1);
  Node& lookup = AddLookup(text, -1, writer);
  Attribute& spellings = AddAttribute(lookup, "keys_strings", Attribute::STRINGS);
  Attribute& indices = AddAttribute(lookup, "values_int64s", Attribute::INTS);
  for (const auto& [spelling, index] : SpellingsOf(encoding)) {
    spellings.add_texts(spelling);
    indices.add_integers(index);
  }
  const int64_t count = encoding.categories_size();
  return writer.Add("Equal", {lookup.outputs(0), writer.Integers({count}, Range(count))})
      .outputs(0);
}

// Returns the numbers with their gaps filled, and where those were.
std::pair<std::string, std::string> FillGaps(const std::vector<double>& fill, const Shape& shape,
                                             Tensor::Type type, NodeWriter& writer) {
  std::string gaps = writer.Add("IsNaN", {"input"}).outputs(0);
  const std::string means = type == Tensor::DOUBLE
                                ? writer.Doubles(shape, fill)
                                : writer.Constant(shape, {fill.begin(), fill.end()});
  return {writer.Add("Where", {gaps, means, "input"}).outputs(0), gaps};
}

// Lays out the numbers, an indicator for each, and the categories, and picks the inputs from those.
std::string Encode(const v1::Preprocessing& preprocessing, Tensor::Type type, NodeWriter& writer) {
  const std::vector<ColumnInputs> columns = InputsOfColumns(preprocessing);
  std::vector<double> fill;
  for (int i = 0; i < preprocessing.fill_size(); ++i) {
    if (columns[i].is_number()) fill.push_back(preprocessing.fill(i));
  }
  const int64_t numbers = std::ssize(fill);
  Names parts;
  if (numbers > 0) {
    Describe("input", type, {numbers}, *writer.graph().add_inputs());
    const auto [filled, gaps] = FillGaps(fill, {numbers}, type, writer);
    parts = {filled, writer.Add("Cast", {gaps}, "to", type)};
  }
  Shape picks;
  int64_t number = 0;
  int64_t texts = 0;
  int64_t next = 2 * numbers;
  for (const ColumnInputs& column : columns) {
    if (column.is_number()) {
      picks.push_back(number);
      if (column.count > 1) picks.push_back(numbers + number);
      ++number;
    } else if (column.Is(v1::ColumnEncoding::ONE_HOT)) {
      parts.push_back(writer.Add("Cast", {OneHot(*column.encoding, texts++, writer)}, "to", type));
      for (int64_t i = 0; i < column.count; ++i) picks.push_back(next++);
    }
  }
  if (texts > 0) Describe("categories", Tensor::STRING, {texts}, *writer.graph().add_inputs());
  const std::string all = writer.Add("Concat", parts, "axis", 1);
  return writer.Add("Gather", {all, writer.Integers({std::ssize(picks)}, picks)}, "axis", 1);
}

}  // namespace

std::string WriteInputs(const v1::Preprocessing& preprocessing, const Shape& shape,
                        Tensor::Type type, NodeWriter& writer) {
  if (preprocessing.encodings().empty()) {
    Describe("input", type, shape, *writer.graph().add_inputs());
    const auto& fill = preprocessing.fill();
    return fill.empty() ? "input" : FillGaps({fill.begin(), fill.end()}, shape, type, writer).first;
  }
  std::string flat = Encode(preprocessing, type, writer);
  if (shape.size() == 1) return flat;
  Shape batch = {-1};
  batch.insert(batch.end(), shape.begin(), shape.end());
  return writer.Add("Reshape", {flat, writer.Integers({std::ssize(batch)}, batch)}).outputs(0);
}

Names WriteLookups(const v1::Graph& graph, const RowSet& rows, NodeWriter& writer) {
  Describe("keys", Tensor::INT64, {graph.tables_size()}, *writer.graph().add_inputs());
  const RowList none;
  Names outputs;
  for (int i = 0; i < graph.tables_size(); ++i) {
    const RowList& list = rows.contains(i) ? rows.at(i) : none;
    const int64_t count = std::ssize(list.ids);
    const int64_t dim = graph.tables(i).dim();
    // A last row of zeros is for all other keys. The operator needs at least one of its own.
    Shape keys(std::max<int64_t>(count, 1));
    std::ranges::transform(list.ids, keys.begin(), KeyOfId);
    const std::string column = writer.Add("Gather", {"keys", writer.Integers({}, {i})}, "axis", 1);
    Node& lookup = AddLookup(column, count, writer);
    SetIntegers(lookup, "keys_int64s", keys);
    SetIntegers(lookup, "values_int64s", Range(std::ssize(keys)));
    Tensor& values = *writer.graph().add_initializers();
    values.set_name(absl::StrCat("/accrual/table/", i));
    values.set_type(Tensor::FLOAT);
    values.add_dims(count + 1);
    values.add_dims(dim);
    values.set_raw(absl::StrCat(list.values.bytes(), std::string(dim * sizeof(float), '\0')));
    outputs.push_back(writer.Add("Gather", {values.name(), lookup.outputs(0)}, "axis", 0));
  }
  return outputs;
}

size_t LookupBytes(const v1::Graph& graph, const RowSet& rows) {
  constexpr size_t kKeyAndIndexBytes = 17;
  size_t bytes = 0;
  for (const auto& [table, list] : rows) {
    bytes += list.ids.size() * (graph.tables(table).dim() * sizeof(float) + kKeyAndIndexBytes);
  }
  return bytes;
}

void RemoveGapFilling(Graph& graph) {
  for (Node& node : *graph.mutable_nodes()) {
    if (node.op() != "Where" || node.inputs_size() != 3 || node.inputs(2) != "input") continue;
    node.set_op("Identity");
    node.mutable_inputs()->DeleteSubrange(0, 2);
  }
}

}  // namespace accrual::onnx

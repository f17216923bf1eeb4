#include "data/table/table_inputs.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/split.h"

namespace accrual {
namespace {

using Kind = FeatureColumn::Kind;

// One column of TablePass::values.
struct Source {
  ColumnInputs inputs;
  double fill = 0;
  std::vector<int64_t> places;  // Of each category, in the order in which they were met.
};

std::vector<Source> SourcesOf(const TablePass& pass, const v1::Preprocessing& preprocessing) {
  std::vector<ColumnInputs> inputs = InputsOfColumns(preprocessing);
  while (inputs.size() < pass.columns().size()) inputs.push_back({.first = std::ssize(inputs)});
  std::vector<Source> sources;
  for (int i = 0; i < std::ssize(pass.columns()); ++i) {
    const FeatureColumn& column = pass.columns()[i];
    if (column.kind() == Kind::kEmbedded) continue;
    Source& source = sources.emplace_back(inputs[i]);
    if (i < preprocessing.fill_size()) source.fill = preprocessing.fill(i);
    for (const std::string& category : column.categories()) {
      const auto& sorted = inputs[i].encoding->categories();
      source.places.push_back(std::ranges::find(sorted, category) - sorted.begin());
    }
  }
  return sources;
}

template <typename T>
absl::StatusOr<Bytes> Spread(const Array& values, const std::vector<Source>& sources, int64_t width,
                             SpoolBudget& budget) {
  Spool spool(budget);
  std::vector<T> row(width);
  const T* value = ValuesIn<T>(values.bytes).data();
  for (int64_t i = 0; i < values.rows() && !spool.failed(); ++i) {
    std::ranges::fill(row, 0);
    for (const Source& source : sources) {
      T* out = &row[source.inputs.first];
      if (!source.inputs.is_number()) {
        if (*value >= 0) out[source.places[static_cast<size_t>(*value)]] = 1;
      } else if (std::isnan(*value)) {
        out[0] = static_cast<T>(source.fill);
        if (source.inputs.count > 1) out[1] = 1;
      } else {
        out[0] = *value;
      }
      ++value;
    }
    spool.AppendValues<T>(row);
  }
  return std::move(spool).Finish();
}

}  // namespace

void MeasureFill(const TablePass& pass, Reading& reading) {
  const Array& values = pass.values();
  std::optional<Split> split;
  if (reading.data().has_validation_split() && values.rows() > 1)
    split.emplace(values.rows(), reading.data().validation_split());
  const int64_t width = values.shape[1];
  std::vector<double> row(width);
  std::vector<double> counts(width);
  // Sums are of the distances from each column's first value, so that large numbers keep their
  // digits.
  std::vector<double> firsts(width);
  std::vector<double> sums(width);
  for (int64_t i = 0; width > 0 && i < (split ? split->train_rows() : values.rows()); ++i) {
    values.ReadWide((split ? split->TrainRow(i) : i) * width, row);
    for (int64_t c = 0; c < width; ++c) {
      if (std::isnan(row[c])) continue;
      if (counts[c] == 0) firsts[c] = row[c];
      ++counts[c];
      sums[c] += row[c] - firsts[c];
    }
  }
  reading.preprocessing.clear_fill();
  size_t c = 0;
  for (const FeatureColumn& column : pass.columns()) {
    const bool has_mean = column.kind() == Kind::kNumber && counts[c] > 0;
    reading.preprocessing.add_fill(has_mean ? firsts[c] + sums[c] / counts[c] : 0);
    if (column.kind() != Kind::kEmbedded) ++c;
  }
}

absl::StatusOr<Part> ToInputs(const TablePass& pass, Reading& reading) {
  const std::vector<Source> sources = SourcesOf(pass, reading.preprocessing);
  Array inputs = pass.values();
  const int64_t width =
      sources.empty() ? 0 : sources.back().inputs.first + sources.back().inputs.count;
  if (std::ranges::any_of(sources, [](const Source& one) { return one.inputs.encoding; }) ||
      std::ranges::any_of(pass.columns(), &FeatureColumn::gaps)) {
    const auto spread = reading.wide ? Spread<double> : Spread<float>;
    ASSIGN_OR_RETURN(inputs.bytes, spread(pass.values(), sources, width, reading.budget));
    inputs.shape[1] = width;
  }
  Part part{std::move(inputs)};
  part.is_table = true;
  part.unlabelled_rows = pass.unlabelled_rows();
  if (pass.keys().shape[1] > 0) part.keys = pass.keys();
  part.rounded.resize(width);
  for (size_t i = 0; i < sources.size(); ++i) {
    part.rounded[sources[i].inputs.first] = pass.rounded()[i];
  }
  return part;
}

}  // namespace accrual

#include "server/leader/external_model.h"

#include <absl/strings/str_join.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/tensor/graph.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"

namespace accrual {
namespace {

// Of a model that has only tables, whose rounds are those of a flat buffer all the same.
constexpr int64_t kLeastSize = 64;
constexpr size_t kMaxDifferencesShown = 5;
// A status must fit into gRPC's headers.
constexpr size_t kMaxShownBytes = 200;

std::string Shown(std::string_view text) { return Printable(text.substr(0, kMaxShownBytes)); }

absl::Status CheckTensor(const v1::Parameter& tensor, std::set<std::string>& names) {
  const bool words = tensor.kind() == v1::Parameter::WORDS;
  if (!v1::Parameter::Kind_IsValid(tensor.kind()) ||
      std::ranges::any_of(tensor.shape(), [](int64_t size) { return size < 0; }) ||
      (words ? BytesOfType(tensor.dtype()) == 0 : !tensor.dtype().empty())) {
    return BadInput("its tensor '", Shown(tensor.name()), "' has an invalid kind, shape or dtype");
  }
  const std::string& type = tensor.content().dtype();
  if (tensor.has_content() &&
      (IsTrained(tensor) || ElementCount(tensor.shape()) == 0 ||
       (words ? type != tensor.dtype() : type != "F32" && type != "F16" && type != "BF16"))) {
    return BadInput("its tensor '", Shown(tensor.name()), "' cannot be such a constant");
  }
  for (int i = 0; i <= tensor.aliases_size(); ++i) {
    const std::string& name = i == 0 ? tensor.name() : tensor.aliases(i - 1);
    if (name.empty() || name == "__metadata__" || !names.insert(name).second) {
      return BadInput("its tensor's name '", Shown(name), "' is empty or taken; rename it");
    }
  }
  return absl::OkStatus();
}

absl::Status TooLarge() {
  return BadInput("its model does not fit the memory of shard 0's host; use a larger one");
}

std::string Describe(const v1::Parameter& tensor, bool with_frozen) {
  std::string text = FormatShape(tensor.shape());
  if (tensor.kind() == v1::Parameter::WORDS) {
    absl::StrAppend(&text, " of ", tensor.dtype());
  } else if (tensor.kind() != v1::Parameter::WEIGHT) {
    absl::StrAppend(&text, tensor.kind() == v1::Parameter::MEAN ? " buffer" : " variance");
  }
  if (with_frozen && tensor.frozen()) absl::StrAppend(&text, " frozen");
  if (!tensor.aliases().empty()) {
    absl::StrAppend(&text, " tied to ", absl::StrJoin(tensor.aliases(), ", "));
  }
  return text;
}

}  // namespace

Tensors TensorsOf(const v1::Graph& graph) {
  Tensors tensors = graph.parameters();
  tensors.MergeFrom(graph.constants());
  return tensors;
}

absl::StatusOr<v1::Graph> LayOut(const Tensors& tensors, const Tables& tables, const v1::Job& job) {
  v1::Graph graph;
  const int groups = job.script().groups_size();
  for (const v1::Parameter& tensor : tensors) {
    v1::Parameter& copy = *(tensor.has_content() ? graph.add_constants() : graph.add_parameters());
    copy = tensor;
    if (groups == 0 || !IsTrained(tensor)) {
      copy.clear_group();
    } else if (tensor.group() < 0 || tensor.group() >= groups) {
      return BadInput("its tensor '", Shown(tensor.name()), "' is in no group of the job's");
    }
  }
  const auto rank = [](const v1::Parameter* tensor) {
    return std::tuple(tensor->kind() == v1::Parameter::WEIGHT, tensor->kind(),
                      std::string_view(tensor->name()));
  };
  std::sort(graph.mutable_parameters()->pointer_begin(), graph.mutable_parameters()->pointer_end(),
            [&](const v1::Parameter* a, const v1::Parameter* b) { return rank(a) < rank(b); });

  // Shard 0 holds the whole model at the start and at the end, beside its own part.
  const int64_t room =
      sysconf(_SC_PHYS_PAGES) / 2 * (sysconf(_SC_PAGESIZE) / int64_t{sizeof(float)});
  std::set<std::string> names;
  for (v1::Parameter& tensor : *graph.mutable_parameters()) {
    RETURN_IF_ERROR(CheckTensor(tensor, names));
    if (StoredCount(tensor) > static_cast<double>(room - graph.size())) return TooLarge();
    // An empty tensor takes room too, so that no segment is empty.
    const auto count = static_cast<int64_t>(StoredCount(tensor));
    if (count == 0) tensor.set_frozen(true);
    PlaceTensor(tensor, std::max<int64_t>(count, 1), graph);
  }
  std::sort(graph.mutable_constants()->pointer_begin(), graph.mutable_constants()->pointer_end(),
            [](const v1::Parameter* a, const v1::Parameter* b) { return a->name() < b->name(); });
  for (int64_t offset = 0; v1::Parameter& tensor : *graph.mutable_constants()) {
    RETURN_IF_ERROR(CheckTensor(tensor, names));
    const double bytes =
        static_cast<double>(ElementCount(tensor.shape())) * BytesOfType(tensor.content().dtype());
    if (bytes > static_cast<double>((room - graph.size()) * int64_t{sizeof(float)} - offset))
      return TooLarge();
    tensor.set_offset(std::exchange(offset, offset + static_cast<int64_t>(bytes)));
  }
  *graph.mutable_tables() = tables;
  std::sort(graph.mutable_tables()->pointer_begin(), graph.mutable_tables()->pointer_end(),
            [](const v1::Table* a, const v1::Table* b) { return a->name() < b->name(); });
  for (double left = static_cast<double>(room - graph.size()); const v1::Table& table : tables) {
    if (!table.has_tensor()) continue;
    RETURN_IF_ERROR(CheckTensor(table.tensor(), names));
    left -= StoredCount(table.tensor());
    if (left < 0) return TooLarge();
  }
  if (tables.empty() && std::ranges::none_of(graph.parameters(), IsTrained))
    return BadInput("its model has nothing to train; let a parameter require a gradient");
  if (graph.size() == 0) graph.set_size(kLeastSize);
  return graph;
}

absl::Status CheckSameTensors(const v1::Graph& theirs, const v1::Graph& expected,
                              bool compare_frozen) {
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const v1::Parameter& tensor : TensorsOf(theirs)) {
    both[tensor.name()].first = Describe(tensor, compare_frozen);
  }
  for (const v1::Parameter& tensor : TensorsOf(expected)) {
    both[tensor.name()].second = Describe(tensor, compare_frozen);
  }
  const auto show = [](const std::string& text) { return text.empty() ? "missing" : Shown(text); };
  std::vector<std::string> differences;
  for (const auto& [name, pair] : both) {
    if (pair.first == pair.second) continue;
    differences.push_back(absl::StrCat(Shown(name), " is ", show(pair.first), " here and ",
                                       show(pair.second), " there"));
  }
  if (differences.empty()) return absl::OkStatus();
  if (const size_t count = differences.size(); count > kMaxDifferencesShown) {
    differences.resize(kMaxDifferencesShown);
    differences.push_back(absl::StrCat("and ", count - kMaxDifferencesShown, " more"));
  }
  return BadInput("its model differs from the run's (", absl::StrJoin(differences, "; "),
                  "); run the same program on every worker, or start the job with --overwrite");
}

}  // namespace accrual

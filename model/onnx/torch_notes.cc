#include "model/onnx/torch_notes.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include <set>
#include <utility>

#include "model/onnx/attributes.h"

namespace accrual::onnx {
namespace {

// A longer name would take quadratic time, and is no module's.
constexpr size_t kMaxPathBytes = 1000;

std::string_view Note(const google::protobuf::RepeatedPtrField<Entry>& notes,
                      std::string_view key) {
  for (const Entry& note : notes) {
    if (note.key() == key) return note.value();
  }
  return {};
}

// Empty if `text` has no `start`.
std::string_view Between(std::string_view text, std::string_view start, std::string_view ends) {
  const size_t found = text.find(start);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + start.size());
  return text.substr(0, text.find_first_of(ends));
}

// The modules around a node. The newer exporter notes ['', 'head', 'head.1', 'linear'], and the
// older one names the node /head/head.1/Gemm.
std::vector<std::string_view> ModulesOf(const Node& node) {
  std::vector<std::string_view> modules =
      absl::StrSplit(Note(node.metadata(), "pkg.torch.onnx.name_scopes"), '\'');
  const std::string_view path = node.name();
  if (!path.starts_with('/') || path.size() > kMaxPathBytes) return modules;
  for (size_t end = 1; end < path.size(); ++end) {
    if (path[end] == '/') modules.push_back(path.substr(1, end - 1));
  }
  return modules;
}

}  // namespace

bool IsFromPyTorch(const Model& model) { return model.producer_name() == "pytorch"; }

// Each line is like: p_fc_bias: PARAMETER target='fc.bias'
Signature Signature::Of(const Graph& graph) {
  Signature signature;
  const std::string_view text =
      Note(graph.metadata(), "pkg.torch.export.ExportedProgram.graph_signature");
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::string_view name = line.substr(0, line.find(':'));
    const std::string_view kind = Between(line, ": ", " ");
    if (kind == "USER_OUTPUT") signature.output = name;
    if (kind != "PARAMETER" && kind != "BUFFER" && kind != "CONSTANT_TENSOR") continue;
    const std::string tensor(Between(line, "target='", "'"));
    signature.tensors.emplace(name, tensor);
    signature.is_parameter.emplace(tensor, kind == "PARAMETER");
  }
  return signature;
}

bool Signature::IsParameter(const std::string& name) const {
  const auto found = is_parameter.find(name);
  return found != is_parameter.end() && found->second;
}

// As in: %linear : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = (%x,
// %p_fc_weight, %p_fc_bias), kwargs = {})
TorchCall TorchCall::Of(const Node& node) {
  const std::string_view text = Note(node.metadata(), "pkg.torch.onnx.fx_node");
  TorchCall call{{}, Between(text, "[target=", "]"), {}};
  for (const std::string_view part : absl::StrSplit(text, '%', absl::SkipEmpty())) {
    const std::string_view name = part.substr(0, part.find_first_of(" ,)]}"));
    (call.name.empty() ? call.name : call.arguments.emplace_back()) = name;
  }
  return call;
}

bool WasTraining(const Node& norm) {
  // The newer exporter's nodes never say that they train.
  if (const TorchCall call = TorchCall::Of(norm); call.IsBatchNorm()) {
    return call.function.find("no_training") == std::string_view::npos;
  }
  return norm.outputs_size() > 1 || Attributes(norm).Integer("training_mode", 0) != 0;
}

std::optional<std::string> FindSkippedModule(const Graph& graph) {
  std::set<std::pair<std::string_view, int>> numbered;  // The parent, with its separator.
  for (const Node& node : graph.nodes()) {
    // PyTorch 2.13 writes this for a dropout in evaluation mode, where 2.14 writes nothing.
    const std::string_view classes = Note(node.metadata(), "pkg.torch.onnx.class_hierarchy");
    if (node.op() == "Identity" && classes.find("modules.dropout.") != std::string_view::npos)
      continue;
    for (const std::string_view module : ModulesOf(node)) {
      const size_t last = module.find_last_of("./") + 1;
      if (int number = 0; absl::SimpleAtoi(module.substr(last), &number)) {
        numbered.emplace(module.substr(0, last), number);
      }
    }
  }
  for (const auto& [parent, number] : numbered) {
    if (number > 0 && !numbered.contains({parent, number - 1})) {
      return absl::StrCat(parent.substr(parent.rfind('/') + 1), number - 1);
    }
  }
  return std::nullopt;
}

}  // namespace accrual::onnx

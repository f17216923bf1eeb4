#include "model/onnx/import.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "common/store/input_files.h"
#include "model/onnx/export.h"
#include "model/onnx/export_columns.h"
#include "model/onnx/folding.h"
#include "model/onnx/operators.h"
#include "model/onnx/torch_checks.h"
#include "model/onnx/torch_notes.h"
#include "model/onnx/translation.h"

namespace accrual {
namespace {

using onnx::kAnyBatch;

constexpr int kOldestOpset = 9;

absl::StatusOr<const onnx::Port*> FindInput(const onnx::Graph& graph) {
  std::set<std::string_view> stored;
  for (const onnx::Tensor& tensor : graph.initializers()) stored.insert(tensor.name());
  std::vector<const onnx::Port*> inputs;
  for (const onnx::Port& port : graph.inputs()) {
    if (!stored.contains(port.name())) inputs.push_back(&port);
  }
  if (inputs.size() == 1 && graph.outputs_size() == 1) return inputs.front();
  return BadInput("has ", inputs.size(), " input(s) and ", graph.outputs_size(), " output(s); ",
                  "export a model that takes one tensor and returns one, with its parameters");
}

absl::StatusOr<onnx::Translation> Begin(const onnx::Model& model,
                                        const std::filesystem::path& folder, Shape shape,
                                        OnnxReading reading) {
  ASSIGN_OR_RETURN(const onnx::Port* input, FindInput(model.graph()));
  const auto& dims = input->type().tensor().shape().dims();
  if (shape.empty()) {
    for (int axis = 1; axis < dims.size(); ++axis) shape.push_back(dims[axis].size());
    if (shape.empty() || std::ranges::min(shape) < 1) {
      return BadInput("does not fix the shape of an example; give it in model.input");
    }
  }
  ASSIGN_OR_RETURN(GraphBuilder builder, GraphBuilder::Create(shape));
  const bool fixed = !dims.empty() && dims[0].size() > 0 && dims[0].size() < kAnyBatch;
  return onnx::Translation(model, folder, input->name(), fixed ? dims[0].size() : kAnyBatch,
                           std::move(builder), reading);
}

// Says why the node cannot be trained, if it is so. After such a node, shapes are unknown, and only
// the operators of those that follow it can be checked.
std::string TranslateNode(const onnx::Node& node, bool after_problem,
                          onnx::Translation& translation) {
  const auto is_dynamic = [&](const std::string& name) { return translation.IsDynamic(name); };
  const bool dynamic = std::ranges::any_of(node.outputs(), is_dynamic);
  if (!node.domain().empty() && node.domain() != "ai.onnx") {
    return absl::StrCat(node.domain(), ".", node.op());
  }
  if (!(dynamic ? onnx::CanTranslate(node.op()) : onnx::CanFold(node.op()))) {
    if (node.op() == "Erf") return "Erf, which opset_version=20 leaves out of GELU";
    return dynamic || !onnx::CanTranslate(node.op()) ? node.op() : node.op() + " of constants";
  }
  if (translation.IsKnown(node.outputs(0))) return "";  // It is part of the layer before.
  for (const std::string& name : node.inputs()) {
    if (name.empty() || translation.IsKnown(name)) continue;
    return after_problem ? "" : absl::StrCat(node.op(), ", which reads an output that is not kept");
  }
  const absl::Status status =
      dynamic ? onnx::Translate(node, translation) : translation.FoldNode(node);
  return status.ok() ? "" : absl::StrCat(node.op(), ": ", status.message());
}

absl::Status TranslateNodes(onnx::Translation& translation) {
  std::map<std::string, std::vector<std::string>> problems;
  for (const onnx::Node* node : translation.live_nodes()) {
    const std::string problem = TranslateNode(*node, !problems.empty(), translation);
    if (problem.empty()) continue;
    problems[problem].push_back(node->name().empty() ? node->outputs(0) : node->name());
  }
  if (problems.empty()) return absl::OkStatus();
  std::vector<std::string> lines;
  lines.reserve(problems.size());
  for (const auto& [problem, nodes] : problems) {
    lines.push_back(absl::StrCat(problem, nodes.size() == 1 ? " (node " : " (nodes ",
                                 absl::StrJoin(nodes, ", "), ")"));
  }
  return BadInput("cannot train ", absl::StrJoin(lines, "; "),
                  ". Replace these in the model; docs/models.md lists what is supported");
}

}  // namespace

absl::StatusOr<ImportedModel> ImportOnnx(std::string_view file, const std::filesystem::path& folder,
                                         const Shape& input, OnnxReading reading) {
  onnx::Model model;
  if (file.size() > INT32_MAX || !model.ParseFromString(file) || !model.has_graph()) {
    return BadInput("is truncated or not an ONNX file; write one with torch.onnx.export");
  }
  if (model.graph().nodes_size() > GraphBuilder::kMaxNodes) {
    return BadInput("has more than ", FormatCount(GraphBuilder::kMaxNodes), " nodes");
  }
  if (IsOwnExport(file)) onnx::RemoveGapFilling(*model.mutable_graph());
  ASSIGN_OR_RETURN(onnx::Translation translation, Begin(model, folder, input, reading));
  if (translation.opset() < kOldestOpset) {
    return BadInput("has an opset before ", kOldestOpset,
                    "; export it again with opset_version=20");
  }
  const bool checked = translation.strict() && onnx::IsFromPyTorch(model);
  if (checked) RETURN_IF_ERROR(onnx::CheckNothingLost(translation));
  RETURN_IF_ERROR(TranslateNodes(translation));
  ImportedModel imported;
  ASSIGN_OR_RETURN(imported.graph, translation.Finish());
  imported.weights = translation.Weights(imported.graph);
  if (checked) RETURN_IF_ERROR(onnx::ApplyRoles(translation, imported.graph));
  ASSIGN_OR_RETURN(imported.untrainable, onnx::FindUntrainable(translation));
  imported.warnings = translation.warnings();
  return imported;
}

absl::StatusOr<ImportedModel> ImportJobModel(const v1::Job& job, OnnxReading reading) {
  ASSIGN_OR_RETURN(const auto path, ExpandPath(job.model().onnx(), job.folder()));
  ASSIGN_OR_RETURN(const Bytes file, InputFiles::Patient().Map(path));
  ASSIGN_OR_RETURN(ImportedModel model, Annotate(ImportOnnx(file.view, path.parent_path(),
                                                            ToShape(job.model().input()), reading),
                                                 path.string()));
  const v1::Data& data = job.data();
  const bool may_standardize =
      data.has_standardize() ? data.standardize() : LearnsPreprocessing(job);
  if (reading == OnnxReading::kStrict && IsOwnExport(file.view) &&
      !model.graph.nodes(0).has_layer() && (may_standardize || IsScaled(data))) {
    return BadInput(
        "an export scales its input itself; set `data.standardize: false`, and remove data.scale, "
        "mean and std, or fine-tune with model.init instead");
  }
  return model;
}

}  // namespace accrual

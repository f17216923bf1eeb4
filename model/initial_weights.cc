#include "model/initial_weights.h"

#include <algorithm>
#include <cmath>

#include "common/base/files.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/store/input_files.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"
#include "model/job_graph.h"
#include "model/onnx/import.h"

namespace accrual {
namespace {

// PyTorch's defaults. A norm starts as the identity, and the weights and biases of any other layer
// are uniform within 1 / sqrt(fan-in).
HostBuffer Draw(int64_t seed, const v1::Graph& graph) {
  HostBuffer weights = HostBuffer::Filled(graph.size(), 0);
  for (const v1::Node& node : graph.nodes()) {
    for (const int index : node.parameters()) {
      const v1::Parameter& parameter = graph.parameters(index);
      const auto values =
          weights.span().subspan(parameter.offset(), ElementCount(parameter.shape()));
      if (node.layer().has_batch_norm() || node.layer().has_layer_norm()) {
        const bool scale = parameter.kind() == v1::Parameter::WEIGHT && index == node.parameters(0);
        if (scale || parameter.kind() == v1::Parameter::VARIANCE) std::ranges::fill(values, 1);
        continue;
      }
      const auto& weight_shape = graph.parameters(node.parameters(0)).shape();
      const int64_t fan_in = ElementCount(weight_shape) / weight_shape[0];
      const auto bound = static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in)));
      const uint64_t key = StreamKey(seed, Stream::kInit, index);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = (2 * RandomUniform(key, i) - 1) * bound;
    }
  }
  return weights;
}

absl::StatusOr<HostBuffer> OnnxWeights(const v1::Job& job, const v1::Graph& graph,
                                       OnnxReading reading) {
  ASSIGN_OR_RETURN(const ImportedModel model, ImportJobModel(job, reading));
  if (model.graph.size() != graph.size()) return BadInput("changed while it was read; start again");
  return model.weights;
}

absl::Status ApplyInit(const v1::Job& job, const v1::Graph& graph, const std::vector<bool>& skipped,
                       const HostBuffer& weights) {
  ASSIGN_OR_RETURN(const auto path, ExpandPath(job.model().init(), job.folder()));
  ASSIGN_OR_RETURN(const Bytes file, InputFiles::Patient().Map(path));
  const absl::Status status = ReadWeights(file.view, graph, skipped, weights);
  if (status.ok() || !status.message().starts_with(kDoesNotFit)) {
    return Annotate(status, path.string());
  }
  return BadInput(path.string(), ": ", status.message(),
                  ". To leave a new head untouched, name it in model.init_except");
}

}  // namespace

absl::StatusOr<std::vector<bool>> SkippedByInit(const JobFile& file, v1::Graph graph) {
  for (const v1::Table& table : graph.tables()) graph.add_parameters()->set_name(table.name());
  return Annotate(PickTensors(graph, file.job.model().init_except()),
                  file.locations.Describe("model.init_except"));
}

absl::StatusOr<HostBuffer> InitialWeights(const JobFile& file, const v1::Graph& graph,
                                          OnnxReading reading) {
  const v1::Job& job = file.job;
  ASSIGN_OR_RETURN(HostBuffer weights, job.model().has_onnx()
                                           ? Annotate(OnnxWeights(job, graph, reading),
                                                      file.locations.Describe("model.onnx"))
                                           : Draw(job.seed(), graph));
  if (!job.model().has_init()) return weights;
  ASSIGN_OR_RETURN(const std::vector<bool> skipped, SkippedByInit(file, graph));
  RETURN_IF_ERROR(
      Annotate(ApplyInit(job, graph, skipped, weights), file.locations.Describe("model.init")));
  return weights;
}

}  // namespace accrual

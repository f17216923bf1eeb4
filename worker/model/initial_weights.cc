#include "worker/model/initial_weights.h"

#include <cmath>

#include "common/files.h"
#include "common/random.h"
#include "common/safetensors.h"
#include "common/shape.h"
#include "common/status.h"

namespace accrual {
namespace {

// PyTorch's default for weights and biases alike: uniform within 1 / sqrt(fan-in).
Floats Draw(int64_t seed, const v1::Graph& graph) {
  Floats weights = Floats::Filled(graph.size(), 0);
  for (const v1::Node& node : graph.nodes()) {
    for (const int index : node.parameters()) {
      const auto& weight_shape = graph.parameters(node.parameters(0)).shape();
      const int64_t fan_in = ElementCount(weight_shape) / weight_shape[0];
      const auto bound = static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in)));
      const v1::Parameter& parameter = graph.parameters(index);
      const uint64_t key = StreamKey(seed, Stream::kInit, index);
      const std::span<float> values =
          weights.span().subspan(parameter.offset(), ElementCount(parameter.shape()));
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = (2 * RandomUniform(key, i) - 1) * bound;
    }
  }
  return weights;
}

absl::StatusOr<Floats> Load(const v1::Job& job, const v1::Graph& graph) {
  ASSIGN_OR_RETURN(const auto path, ExpandPath(job.model().init(), job.folder()));
  return LoadWeights(path, graph);
}

}  // namespace

absl::StatusOr<Floats> InitialWeights(const JobFile& file, const v1::Graph& graph) {
  if (!file.job.model().has_init()) return Draw(file.job.seed(), graph);
  return Annotate(Load(file.job, graph), file.locations.Describe("model.init"));
}

}  // namespace accrual

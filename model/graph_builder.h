#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <span>
#include <string>
#include <vector>

#include "common/tensor/graph.h"
#include "common/tensor/shape.h"
#include "kernels/layer_spec.h"
#include "proto/graph.pb.h"

namespace accrual {

// Infers a model's shapes and places its parameters, layer by layer. Values are numbered as in
// Node.inputs.
class GraphBuilder {
 public:
  static constexpr int kMaxNodes = 100'000;
  static constexpr size_t kMaxRank = 4;

  static absl::StatusOr<GraphBuilder> Create(const Shape& input);

  // Starts with an embedding layer, which gives each of the `columns`' rows, and then the `numbers`
  // of the input. There may be none of those.
  static absl::StatusOr<GraphBuilder> WithEmbedding(const v1::Layer& layer, const std::string& name,
                                                    std::span<const std::string> columns,
                                                    int64_t numbers);

  // Returns the layer's output. Its tensors are named `name`.weight, and so on.
  absl::StatusOr<int> Add(const v1::Layer& layer, const std::string& name, std::vector<int> inputs);
  absl::StatusOr<int> AddConstant(const Shape& shape, std::span<const float> values);

  Shape ShapeOf(int value) const { return accrual::ShapeOf(graph_, value); }
  int last() const { return graph_.nodes_size(); }
  // Those of the latest layer, in the order of Node.parameters.
  std::vector<v1::Parameter*> LatestParameters();

  v1::Graph Finish() const;

 private:
  GraphBuilder() = default;

  absl::Status AddNode(const v1::Layer& layer, std::span<const int> inputs);
  absl::Status EndNode();
  absl::Status Infer(v1::Layer& layer, const Shape& other);
  absl::Status InferConv2d(v1::Layer::Conv2d& conv);
  absl::Status InferLinear(const v1::Layer::Linear& linear);
  absl::Status InferBatchNorm(const v1::Layer::BatchNorm& norm);
  absl::Status InferLayerNorm(v1::Layer::LayerNorm& norm);
  absl::Status AddWeights(const Shape& weight, const Shape& bias);
  absl::Status AddParameter(std::string_view suffix, const Shape& shape, v1::Parameter::Kind kind);

  v1::Graph graph_;  // Its parameters are not placed yet.
  std::set<std::string> tensors_;
  int64_t parameter_count_ = 0;
  // Of the node that is being added.
  std::string name_;
  Shape shape_;
};

// Of a layer that has a height and a width for each.
template <typename Windowed>
Window WindowOf(const Windowed& layer) {
  return {{layer.kernel_size(0), layer.kernel_size(1)},
          {layer.stride(0), layer.stride(1)},
          {layer.padding(0), layer.padding(1)}};
}

inline Extent DilationOf(const v1::Layer::Conv2d& conv) {
  return conv.dilation().empty() ? Extent{1, 1} : Extent{conv.dilation(0), conv.dilation(1)};
}

}  // namespace accrual

// Reading a v1::Graph, and laying its tensors out.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "proto/graph.pb.h"

namespace accrual {

// The values that node `index` reads, numbered as in Node.inputs.
inline std::vector<int> InputsOf(const v1::Graph& graph, int index) {
  const v1::Node& node = graph.nodes(index);
  if (node.inputs().empty() && node.has_layer()) return {index};
  return {node.inputs().begin(), node.inputs().end()};
}

inline Shape ShapeOf(const v1::Graph& graph, int value) {
  return ToShape(value == 0 ? graph.input_shape() : graph.nodes(value - 1).output_shape());
}

inline Shape OutputShape(const v1::Graph& graph) { return ShapeOf(graph, graph.nodes_size()); }

// How many classes the model tells apart; 0 if its targets are not one class for each example.
inline int64_t ClassCount(const v1::Job& job, const v1::Graph& graph) {
  const int64_t outputs = ElementCount(OutputShape(graph));
  if (job.loss() == v1::Job::CROSS_ENTROPY) return outputs;
  return job.loss() == v1::Job::BCE_WITH_LOGITS && outputs == 1 ? 2 : 0;
}

// The layer's key in a job.
inline std::string KindOf(const v1::Node& node) {
  if (!node.has_layer()) return "constant";
  return std::string(v1::Layer::descriptor()->FindFieldByNumber(node.layer().kind_case())->name());
}

inline bool IsTrained(const v1::Parameter& parameter) {
  return parameter.kind() == v1::Parameter::WEIGHT && !parameter.frozen();
}

// The stretches [begin, end) of the flat buffer that hold tensors that train, in order.
inline std::vector<std::pair<int64_t, int64_t>> TrainedRanges(const v1::Graph& graph) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  bool open = false;
  for (const v1::Parameter& tensor : graph.parameters()) {
    if (IsTrained(tensor) && !open) ranges.emplace_back(tensor.offset(), graph.size());
    if (!IsTrained(tensor) && open) ranges.back().second = tensor.offset();
    open = IsTrained(tensor);
  }
  return ranges;
}

// The elements at the start of the flat buffer that are not of kind WEIGHT.
inline int64_t StatisticsCount(const v1::Graph& graph) {
  const auto weight =
      std::ranges::find(graph.parameters(), v1::Parameter::WEIGHT, &v1::Parameter::kind);
  if (weight != graph.parameters().end()) return weight->offset();
  return graph.parameters().empty() ? 0 : graph.size();
}

// Gives `tensor` the next `count` elements of the flat buffer.
inline void PlaceTensor(v1::Parameter& tensor, int64_t count, v1::Graph& graph) {
  constexpr int64_t kAlignment = 64;  // 256 bytes, which GPU libraries assume.
  tensor.set_offset(graph.size());
  graph.set_size(graph.size() + (count + kAlignment - 1) / kAlignment * kAlignment);
}

// Whether the model's input goes to a linear layer and nowhere else, so that it may be sparse.
inline bool StartsWithLinear(const v1::Graph& graph) {
  for (int i = 1; i < graph.nodes_size(); ++i) {
    if (std::ranges::count(graph.nodes(i).inputs(), 0) > 0) return false;
  }
  return graph.nodes(0).layer().has_linear();
}

}  // namespace accrual

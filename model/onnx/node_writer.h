// Appends nodes and ports to an ONNX graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/tensor/shape.h"
#include "proto/onnx.pb.h"

namespace accrual::onnx {

Attribute& AddAttribute(Node& node, std::string_view name, Attribute::Type type);
void SetInteger(Node& node, std::string_view name, int64_t value);
void SetReal(Node& node, std::string_view name, double value);
void SetIntegers(Node& node, std::string_view name, const Shape& values);

// With a batch of any size before `example`.
void Describe(std::string_view name, Tensor::Type type, const Shape& example, Port& port);

// Where a function returns a string, that is the name of its node's output.
class NodeWriter {
 public:
  using Names = std::vector<std::string>;

  explicit NodeWriter(Graph& graph) : graph_(graph) {}

  Graph& graph() { return graph_; }
  std::string latest() const { return graph_.nodes().rbegin()->outputs(0); }

  Node& Add(std::string_view op, const Names& inputs);
  // With one attribute.
  std::string Add(std::string_view op, const Names& inputs, std::string_view name, int64_t value);

  // The constant's tensor, still without values.
  Tensor& AddTensor(Tensor::Type type, const Shape& shape);
  std::string Constant(const Shape& shape, const std::vector<float>& values);
  std::string Doubles(const Shape& shape, const std::vector<double>& values);
  std::string Integers(const Shape& shape, const std::vector<int64_t>& values);
  std::string Filled(const Shape& shape, float value);

 private:
  Graph& graph_;
};

}  // namespace accrual::onnx

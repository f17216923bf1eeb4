#include "worker/model/lowering.h"

#include <algorithm>

#include "common/shape.h"

namespace accrual {
namespace {

template <typename Range>
Dims ToDims(const Range& shape) {
  return shape.size() == 3 ? Dims{shape[0], shape[1], shape[2]} : Dims{ElementCount(shape)};
}

template <typename Windowed>
Window ToWindow(const Windowed& layer) {
  return {{layer.kernel_size(0), layer.kernel_size(1)},
          {layer.stride(0), layer.stride(1)},
          {layer.padding(0), layer.padding(1)}};
}

LayerSpec ToSpec(const v1::Layer& layer) {
  switch (layer.kind_case()) {
    case v1::Layer::kConv2D:
      return {.kind = LayerKind::kConv2d, .window = ToWindow(layer.conv2d())};
    case v1::Layer::kMaxPool2D:
      return {.kind = LayerKind::kMaxPool2d, .window = ToWindow(layer.max_pool2d())};
    case v1::Layer::kAvgPool2D:
      return {.kind = LayerKind::kAvgPool2d,
              .window = ToWindow(layer.avg_pool2d()),
              .count_include_pad = layer.avg_pool2d().count_include_pad()};
    case v1::Layer::kLinear:
      return {.kind = LayerKind::kLinear};
    case v1::Layer::kRelu:
      return {.kind = LayerKind::kRelu};
    case v1::Layer::kDropout:
      return {.kind = LayerKind::kDropout,
              .drop_probability = static_cast<float>(layer.dropout().p())};
    case v1::Layer::kFlatten:
    case v1::Layer::KIND_NOT_SET:
      break;
  }
  return {.kind = LayerKind::kFlatten};
}

// Max pooling commutes with ReLU, which has less to do after it.
void PoolBeforeRelu(std::vector<Operation>& operations) {
  for (size_t i = 1; i < operations.size(); ++i) {
    LayerSpec& relu = operations[i - 1].spec;
    LayerSpec& pool = operations[i].spec;
    if (relu.kind == LayerKind::kRelu && pool.kind == LayerKind::kMaxPool2d) {
      relu.input = relu.output = pool.output;
      std::swap(relu, pool);
    }
  }
}

void FusePooling(const Device& device, std::vector<Operation>& operations) {
  for (auto next = operations.begin() + 1; next < operations.end(); ++next) {
    LayerSpec& conv = (next - 1)->spec;
    const LayerSpec& pool = next->spec;
    if (conv.kind == LayerKind::kConv2d && pool.kind == LayerKind::kMaxPool2d &&
        device.FusesPooling(conv, pool)) {
      conv.kind = LayerKind::kConv2dMaxPool2d;
      conv.pool = pool.window;
      conv.output = pool.output;
      next = operations.erase(next) - 1;
    }
  }
}

}  // namespace

std::vector<Operation> Lower(const v1::Graph& graph, const Device& device) {
  std::vector<Operation> operations;
  Dims dims = ToDims(graph.input_shape());
  if (graph.nodes(0).layer().has_flatten()) dims = {dims.count()};
  if (!device.IsPlain(dims)) {
    operations.push_back(
        {{.kind = LayerKind::kUnflatten, .input = {dims.count()}, .output = dims}});
  }
  const auto flatten = [&] {
    if (!device.IsPlain(dims)) {
      operations.push_back(
          {{.kind = LayerKind::kFlatten, .input = dims, .output = {dims.count()}}});
    }
    dims = {dims.count()};
  };
  for (int i = 0; i < graph.nodes_size(); ++i) {
    const v1::Node& node = graph.nodes(i);
    Operation operation{ToSpec(node.layer())};
    if (operation.spec.kind == LayerKind::kFlatten) {
      flatten();
      continue;
    }
    operation.spec.input = dims;
    operation.spec.output = dims = ToDims(node.output_shape());
    operation.spec.random_stream = i;
    operation.spec.bias = node.parameters_size() > 1;
    if (!node.parameters().empty())
      operation.weight = graph.parameters(node.parameters(0)).offset();
    if (operation.spec.bias) operation.bias = graph.parameters(node.parameters(1)).offset();
    operations.push_back(operation);
  }
  flatten();
  PoolBeforeRelu(operations);
  FusePooling(device, operations);

  bool follows_parameters = false;
  for (Operation& operation : operations) {
    operation.spec.input_gradient = follows_parameters;
    follows_parameters |= operation.weight.has_value();
  }
  return operations;
}

}  // namespace accrual

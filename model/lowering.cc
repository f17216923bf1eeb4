#include "model/lowering.h"

#include <algorithm>

#include "common/tensor/graph.h"
#include "model/fusion.h"
#include "model/graph_builder.h"

namespace accrual {
namespace {

// Keeps the first dimension and the last apart, and so is exact for up to three.
Dims ToDims(const Shape& shape) {
  const int64_t width = shape.size() > 1 ? shape.back() : 1;
  return {shape.front(), ElementCount(shape) / shape.front() / width, width};
}

// With the axes [first, end) as the height.
Dims Around(const Shape& shape, size_t first, size_t end) {
  const std::span<const int64_t> axes = shape;
  return {ElementCount(axes.first(first)), ElementCount(axes.subspan(first, end - first)),
          ElementCount(axes.subspan(end))};
}

LayerSpec Activate(Activation activation) {
  return {.kind = LayerKind::kActivation, .activation = activation};
}

// Leaves the dimensions out, unless the layer is a plain one.
LayerSpec ToSpec(const v1::Layer& layer, const Shape& x, const Shape& other, const Shape& y) {
  using enum LayerKind;
  switch (layer.kind_case()) {
    case v1::Layer::kConv2D:
      return {.kind = kConv2d,
              .window = WindowOf(layer.conv2d()),
              .dilation = DilationOf(layer.conv2d()),
              .groups = std::max(layer.conv2d().groups(), 1)};
    case v1::Layer::kMaxPool2D:
      return {.kind = kMaxPool2d, .window = WindowOf(layer.max_pool2d())};
    case v1::Layer::kAvgPool2D:
      return {.kind = kAvgPool2d,
              .window = WindowOf(layer.avg_pool2d()),
              .count_include_pad = layer.avg_pool2d().count_include_pad()};
    case v1::Layer::kGlobalAvgPool2D: {
      const Extent whole = {static_cast<int>(x[1]), static_cast<int>(x[2])};
      return {.kind = kAvgPool2d, .window = {whole, whole, {}}};
    }
    case v1::Layer::kLinear:
      return {.kind = kLinear};
    case v1::Layer::kRelu:
      return Activate(Activation::kRelu);
    case v1::Layer::kRelu6:
      return Activate(Activation::kRelu6);
    case v1::Layer::kGelu:
      return Activate(layer.gelu().approximate() == v1::Layer::Gelu::TANH ? Activation::kGeluTanh
                                                                          : Activation::kGelu);
    case v1::Layer::kSilu:
      return Activate(Activation::kSilu);
    case v1::Layer::kTanh:
      return Activate(Activation::kTanh);
    case v1::Layer::kSigmoid:
      return Activate(Activation::kSigmoid);
    case v1::Layer::kDropout:
      return {.kind = kDropout, .drop_probability = static_cast<float>(layer.dropout().p())};
    case v1::Layer::kBatchNorm:
      return {.kind = kBatchNorm,
              .scale = layer.batch_norm().affine(),
              .eps = static_cast<float>(layer.batch_norm().eps()),
              .momentum = static_cast<float>(layer.batch_norm().momentum())};
    case v1::Layer::kLayerNorm: {
      const v1::Layer::LayerNorm& norm = layer.layer_norm();
      const Dims rows = Around(x, x.size() - norm.normalized_shape_size(), x.size());
      return {.kind = kLayerNorm,
              .input = rows,
              .output = rows,
              .scale = norm.elementwise_affine(),
              .eps = static_cast<float>(norm.eps())};
    }
    case v1::Layer::kSoftmax: {
      const Dims rows = Around(x, layer.softmax().dim() - 1, layer.softmax().dim());
      return {.kind = kSoftmax, .input = rows, .output = rows};
    }
    case v1::Layer::kConcat: {
      const auto rows = [&](const Shape& of) {
        return Around(of, layer.concat().dim() - 1, x.size());
      };
      return {.kind = kConcat, .input = rows(x), .output = rows(y), .other = rows(other)};
    }
    case v1::Layer::kAdd:
      if (x == other) return {.kind = kAdd};
      [[fallthrough]];
    case v1::Layer::kMultiply:
      return {.kind = layer.has_add() ? kBroadcastAdd : kBroadcastMultiply,
              .input = ToDims(x),
              .output = ToDims(y),
              .other = ToDims(other)};
    case v1::Layer::kFlatten:
    case v1::Layer::kReshape:
      return {.kind = kFlatten};
    case v1::Layer::kEmbedding:
    case v1::Layer::KIND_NOT_SET:
      break;
  }
  return {.kind = kConstant, .output = {ElementCount(y)}};
}

// Turns nodes into operations, and changes a value's layout where its reader needs the other.
class Lowering {
 public:
  Lowering(const v1::Graph& graph, const Device& device, Precision precision, bool sparse)
      : graph_(graph), device_(device), precision_(precision), sparse_(sparse) {}

  std::vector<Operation> Run() {
    for (int i = 0; i < graph_.nodes_size(); ++i) AddNode(i);
    Plain(graph_.nodes_size());
    return operations_;
  }

 private:
  // The forms in which one of the graph's values exists so far; at least one.
  struct Forms {
    std::optional<int> plain;
    std::optional<int> images = std::nullopt;  // In the device's layout, if that is another.
  };

  void AddNode(int index) {
    using enum LayerKind;
    const v1::Node& node = graph_.nodes(index);
    const bool given = node.layer().has_embedding();
    std::vector<int> inputs = given ? std::vector<int>() : InputsOf(graph_, index);
    const Shape x = inputs.empty() ? Shape() : ShapeOf(graph_, inputs.front());
    const Shape y = ShapeOf(graph_, index + 1);
    Operation operation{
        ToSpec(node.layer(), x, inputs.size() > 1 ? ShapeOf(graph_, inputs[1]) : Shape(), y)};
    operation.given = given;
    LayerSpec& spec = operation.spec;
    if (spec.kind == kFlatten) {
      return forms_.push_back(ToDims(x) == ToDims(y) ? Forms(forms_[inputs.front()])
                                                     : Forms{Plain(inputs.front())});
    }
    if (sparse_ && index == 0) spec.kind = kSparseLinear;
    if (CombinesImages(node.layer(), ToDims(y), inputs, spec)) {
      operation.input = Images(inputs[0]);
      operation.other = Images(inputs[1]);
      return AddValue(operation, /*plain=*/false);
    }

    const bool elementwise = spec.kind == kActivation || spec.kind == kDropout || spec.kind == kAdd;
    const bool plain =
        IsPlainLayer(spec.kind) || spec.kind == kSparseLinear ||
        (elementwise && !forms_[inputs.front()].images && IsPlain({ElementCount(x)}));
    if (!IsPlainLayer(spec.kind)) {
      spec.input = plain ? Dims{ElementCount(x)} : ToDims(x);
      spec.output = plain ? Dims{ElementCount(y)} : ToDims(y);
      spec.other = spec.input;
    }
    for (const int input : inputs) {
      (operation.input ? operation.other : operation.input) = plain ? Plain(input) : Images(input);
    }
    spec.random_stream = index;
    operation.constant = {node.constant().data(), static_cast<size_t>(node.constant_size())};
    AttachParameters(node, operation);
    AddValue(operation, plain);
  }

  void AddValue(const Operation& operation, bool plain) {
    const int output = Append(operation);
    forms_.push_back(plain || IsPlain(operation.spec.output) ? Forms{output} : Forms{{}, output});
  }

  // Whether a concatenation or a product can stay in the device's layout. If so, it sets `spec`,
  // and puts a product's larger input first.
  bool CombinesImages(const v1::Layer& layer, const Dims& y, std::vector<int>& inputs,
                      LayerSpec& spec) const {
    const bool concat = layer.has_concat() && layer.concat().dim() == 1;
    if (!concat && !layer.has_multiply()) return false;
    const auto dims = [&](int value) { return ToDims(ShapeOf(graph_, value)); };
    const bool swaps = !concat && dims(inputs[0]) != y;
    const LayerSpec combined = {
        .kind = concat ? LayerKind::kConcatChannels : LayerKind::kMultiplyChannels,
        .input = dims(inputs[swaps ? 1 : 0]),
        .output = y,
        .other = dims(inputs[swaps ? 0 : 1]),
        .precision = precision_};
    const bool fits = concat || (combined.input == y &&
                                 (combined.other == y || combined.other == Dims{y.channels}));
    const bool has_images = forms_[inputs[0]].images || forms_[inputs[1]].images;
    if (!fits || !has_images || !device_.KeepsLayout(combined)) return false;
    if (swaps) std::swap(inputs[0], inputs[1]);
    spec = combined;
    return true;
  }

  void AttachParameters(const v1::Node& node, Operation& operation) const {
    for (const int index : node.parameters()) {
      const v1::Parameter& parameter = graph_.parameters(index);
      if (parameter.kind() == v1::Parameter::WEIGHT) {
        (operation.weight == nullptr ? operation.weight : operation.bias) = &parameter;
      } else {
        (operation.mean == nullptr ? operation.mean : operation.variance) = &parameter;
        operation.spec.fixed_statistics = parameter.frozen();
      }
    }
    const auto trained = [](const v1::Parameter* tensor) { return tensor && !tensor->frozen(); };
    operation.spec.bias = operation.bias != nullptr;
    operation.spec.weight_gradient = trained(operation.weight) || trained(operation.bias);
  }

  bool IsPlain(const Dims& dims) const { return device_.IsPlain(dims, precision_); }

  int Plain(int value) {
    Forms& forms = forms_[value];
    if (forms.plain) return *forms.plain;
    const Dims dims = ToDims(ShapeOf(graph_, value));
    return forms.plain.emplace(Relayout(LayerKind::kFlatten, dims, {dims.count()}, forms.images));
  }

  int Images(int value) {
    const Dims dims = ToDims(ShapeOf(graph_, value));
    if (IsPlain(dims)) return Plain(value);
    Forms& forms = forms_[value];
    if (forms.images) return *forms.images;
    return forms.images.emplace(Relayout(LayerKind::kUnflatten, {dims.count()}, dims, forms.plain));
  }

  int Relayout(LayerKind kind, const Dims& from, const Dims& to, std::optional<int> input) {
    return Append({{.kind = kind, .input = from, .output = to}, input});
  }

  int Append(const Operation& operation) {
    operations_.push_back(operation);
    return static_cast<int>(operations_.size());
  }

  const v1::Graph& graph_;
  const Device& device_;
  const Precision precision_;
  const bool sparse_;
  std::vector<Forms> forms_ = {{0}};
  std::vector<Operation> operations_;
};

}  // namespace

std::vector<Operation> Lower(const v1::Graph& graph, const Device& device, Precision precision,
                             bool sparse) {
  std::vector<Operation> operations =
      Fuse(Lowering(graph, device, precision, sparse).Run(), device);
  const auto needs_gradient = [&](std::optional<int> value) {
    return value.value_or(0) > 0 && operations[value.value_or(0) - 1].has_backward;
  };
  for (Operation& operation : operations) {
    LayerSpec& spec = operation.spec;
    spec.precision = precision;
    spec.weight_gradient &= operation.weight != nullptr;
    spec.input_gradient = needs_gradient(operation.input);
    spec.other_gradient = needs_gradient(operation.other);
    if (spec.kind == LayerKind::kAdd)
      spec.input_gradient |= std::exchange(spec.other_gradient, false);
    operation.has_backward = spec.input_gradient || spec.other_gradient || spec.weight_gradient ||
                             operation.given ||
                             (operation.mean != nullptr && !spec.fixed_statistics);
    operation.plain = IsPlainLayer(spec.kind) || spec.kind == LayerKind::kFlatten ||
                      spec.kind == LayerKind::kSparseLinear ||
                      device.IsPlain(spec.output, precision);
    operation.stored_count =
        operation.plain ? spec.output.count() : device.StoredCount(spec.output, precision);
    operation.defers = device.DefersWeightGradient(spec);
  }
  return operations;
}

}  // namespace accrual

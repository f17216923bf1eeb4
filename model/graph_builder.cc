#include "model/graph_builder.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"

namespace accrual {
namespace {

using Pair = google::protobuf::RepeatedField<int32_t>;

constexpr int64_t kMaxValuesPerExample = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxParameters = int64_t{1} << 36;
constexpr int kSamePadding = -1;
constexpr float kEmbeddingInit = 0.05F;

// Makes height and width of one value, or of none.
void Spread(Pair& pair, int height, int width) {
  if (pair.empty()) {
    pair.Add(height);
    pair.Add(width);
  } else if (pair.size() == 1) {
    pair.Add(int{pair[0]});
  }
}

absl::Status CheckShape(const Shape& shape) {
  if (shape.empty() || shape.size() > GraphBuilder::kMaxRank || std::ranges::min(shape) < 1) {
    return BadInput("an example has shape ", FormatShape(shape), "; it needs 1 to ",
                    GraphBuilder::kMaxRank, " dimensions, none of them empty");
  }
  if (ElementCount(shape) <= kMaxValuesPerExample) return absl::OkStatus();
  return BadInput("shape ", FormatShape(shape), " has more than ",
                  FormatCount(kMaxValuesPerExample), " values for each example; make it smaller");
}

absl::Status CheckStated(std::string_view key, bool stated, int64_t value, int64_t actual) {
  if (!stated || value == actual) return absl::OkStatus();
  return BadInput(key, " is ", value, ", but the input has ", actual,
                  "; correct it, or leave it out");
}

// The next functions take the shape of a layer's input, and change it to that of its output. Those
// that take a mutable layer also resolve its negative numbers.

absl::Status NeedImages(const Shape& shape) {
  if (shape.size() == 3) return absl::OkStatus();
  return BadInput("needs images of [channels, height, width], but its input has shape ",
                  FormatShape(shape), "; put it before any flatten, and check model.input");
}

absl::Status Slide(const Window& window, const Extent& dilation, Shape& shape) {
  RETURN_IF_ERROR(NeedImages(shape));
  const Shape input = shape;
  for (const auto axis : {&Extent::height, &Extent::width}) {
    int64_t& size = shape[axis == &Extent::height ? 1 : 2];
    const int64_t reach = int64_t{window.kernel.*axis - 1} * dilation.*axis + 1;
    const int64_t room = size + 2 * int64_t{window.padding.*axis} - reach;
    if (room < 0) {
      return BadInput("kernel_size ", FormatShape(Shape{window.kernel.height, window.kernel.width}),
                      " does not fit its input ", FormatShape(input),
                      "; use a smaller kernel, more padding or less pooling");
    }
    size = room / window.stride.*axis + 1;
  }
  return absl::OkStatus();
}

absl::Status Broadcast(const Shape& other, Shape& shape) {
  const auto fit = [](int64_t a, int64_t b) { return a == b || a == 1 || b == 1; };
  if (shape == other) return absl::OkStatus();
  if (shape.size() > 3 || !std::ranges::equal(shape, other, fit)) {
    return BadInput("its inputs have shapes ", FormatShape(shape), " and ", FormatShape(other),
                    "; make them equal, or (with up to three dimensions) 1 where they differ");
  }
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = std::max(shape[axis], other[axis]);
  return absl::OkStatus();
}

absl::Status Reshape(v1::Layer::Reshape& layer, Shape& shape) {
  Shape wanted = ToShape(layer.shape());
  if (const auto open = std::ranges::find(wanted, -1); open != wanted.end()) {
    *open = 1;
    if (std::ranges::min(wanted) > 0) *open = ElementCount(shape) / ElementCount(wanted);
  }
  if (wanted.empty() || std::ranges::min(wanted) < 1 ||
      ElementCount(wanted) != ElementCount(shape)) {
    return BadInput("cannot make ", FormatShape(layer.shape()), " of its input ",
                    FormatShape(shape), "; leave the batch out, and use -1 at most once");
  }
  shape = wanted;
  layer.mutable_shape()->Assign(shape.begin(), shape.end());
  return absl::OkStatus();
}

absl::Status ResolveDim(v1::Layer::AlongDim& layer, const Shape& shape) {
  const auto rank = static_cast<int>(shape.size());
  if (layer.dim() == 0 || layer.dim() > rank || layer.dim() < -rank) {
    return BadInput("dim is ", layer.dim(), ", but its input has shape ", FormatShape(shape),
                    " after the batch; give 1 to ", rank, ", or count back from -1");
  }
  if (layer.dim() < 0) layer.set_dim(layer.dim() + rank + 1);
  return absl::OkStatus();
}

absl::Status Concatenate(v1::Layer::AlongDim& layer, const Shape& other, Shape& shape) {
  RETURN_IF_ERROR(ResolveDim(layer, shape));
  const size_t axis = layer.dim() - 1;
  Shape like = other;
  if (like.size() == shape.size()) like[axis] = shape[axis];
  if (like != shape) {
    return BadInput("its inputs have shapes ", FormatShape(shape), " and ", FormatShape(other),
                    "; they may differ only along dim ", layer.dim());
  }
  shape[axis] += other[axis];
  return absl::OkStatus();
}

template <typename Pool>
absl::Status InferPool2d(Pool& pool, Shape& shape) {
  Spread(*pool.mutable_kernel_size(), 1, 1);
  Spread(*pool.mutable_stride(), pool.kernel_size(0), pool.kernel_size(1));
  Spread(*pool.mutable_padding(), 0, 0);
  if (pool.padding(0) > pool.kernel_size(0) / 2 || pool.padding(1) > pool.kernel_size(1) / 2) {
    return BadInput("padding must be at most half of kernel_size");
  }
  return Slide(WindowOf(pool), {1, 1}, shape);
}

}  // namespace

absl::StatusOr<GraphBuilder> GraphBuilder::Create(const Shape& input) {
  RETURN_IF_ERROR(CheckShape(input));
  GraphBuilder builder;
  builder.graph_.mutable_input_shape()->Assign(input.begin(), input.end());
  return builder;
}

absl::StatusOr<GraphBuilder> GraphBuilder::WithEmbedding(const v1::Layer& layer,
                                                         const std::string& name,
                                                         std::span<const std::string> columns,
                                                         int64_t numbers) {
  if (columns.empty()) {
    return BadInput("the table has no categorical column to embed; list those that hold ids in ",
                    "data.categorical, or remove this layer");
  }
  GraphBuilder builder;
  v1::Graph& graph = builder.graph_;
  graph.add_input_shape(numbers);
  for (const std::string& column : columns) {
    v1::Table& table = *graph.add_tables();
    table.set_name(name);
    table.set_column(column);
    table.set_dim(layer.embedding().dim());
    table.set_init(kEmbeddingInit);
  }
  *graph.add_nodes()->mutable_layer() = layer;
  builder.shape_ = {std::ssize(columns) * layer.embedding().dim() + numbers};
  RETURN_IF_ERROR(builder.EndNode());
  return builder;
}

absl::StatusOr<int> GraphBuilder::Add(const v1::Layer& layer, const std::string& name,
                                      std::vector<int> inputs) {
  name_ = name;
  if (!graph_.tables().empty() && std::ranges::count(inputs, 0) > 0) {
    return BadInput("only the embedding may read the input; read that layer's output, which ends ",
                    "in the numeric columns");
  }
  if (!layer.has_add() && !layer.has_multiply() && !layer.has_concat()) {
    if (inputs.size() != 1) return BadInput("takes one input; join several with add or concat");
    RETURN_IF_ERROR(AddNode(layer, inputs));
    return last();
  }
  if (inputs.size() < 2) return BadInput("needs two inputs or more, as in `inputs: [a, b]`");
  // A node has at most two.
  for (size_t i = 1; i < inputs.size(); ++i) {
    RETURN_IF_ERROR(AddNode(layer, std::span(inputs).subspan(i - 1, 2)));
    inputs[i] = last();
  }
  return last();
}

absl::StatusOr<int> GraphBuilder::AddConstant(const Shape& shape, std::span<const float> values) {
  shape_ = shape;
  graph_.add_nodes()->mutable_constant()->Assign(values.begin(), values.end());
  RETURN_IF_ERROR(EndNode());
  return last();
}

std::vector<v1::Parameter*> GraphBuilder::LatestParameters() {
  std::vector<v1::Parameter*> parameters;
  for (const int index : graph_.nodes().rbegin()->parameters()) {
    parameters.push_back(graph_.mutable_parameters(index));
  }
  return parameters;
}

v1::Graph GraphBuilder::Finish() const {
  v1::Graph graph = graph_;
  graph.clear_parameters();
  // The statistics come first, so that they take two segments, and the weights one piece.
  for (const auto kind : {v1::Parameter::MEAN, v1::Parameter::VARIANCE, v1::Parameter::WEIGHT}) {
    for (int n = 0; n < graph_.nodes_size(); ++n) {
      for (int i = 0; i < graph_.nodes(n).parameters_size(); ++i) {
        const v1::Parameter& unplaced = graph_.parameters(graph_.nodes(n).parameters(i));
        if (unplaced.kind() != kind) continue;
        graph.mutable_nodes(n)->set_parameters(i, graph.parameters_size());
        PlaceTensor(*graph.add_parameters() = unplaced, ElementCount(unplaced.shape()), graph);
      }
    }
  }
  // The servers need a flat buffer even if only tables are trained.
  if (v1::Parameter none; graph.size() == 0 && !graph.tables().empty()) PlaceTensor(none, 1, graph);
  return graph;
}

absl::Status GraphBuilder::AddNode(const v1::Layer& layer, std::span<const int> inputs) {
  const bool follows = inputs.size() == 1 && inputs.front() == last();
  shape_ = ShapeOf(inputs.front());
  const Shape other = ShapeOf(inputs.back());
  v1::Node& node = *graph_.add_nodes();
  *node.mutable_layer() = layer;
  if (!follows) node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  RETURN_IF_ERROR(Infer(*node.mutable_layer(), other));
  return EndNode();
}

absl::Status GraphBuilder::EndNode() {
  if (last() > kMaxNodes)
    return BadInput("brings the model above ", FormatCount(kMaxNodes), " layers");
  RETURN_IF_ERROR(CheckShape(shape_));
  graph_.mutable_nodes()->rbegin()->mutable_output_shape()->Assign(shape_.begin(), shape_.end());
  return absl::OkStatus();
}

absl::Status GraphBuilder::Infer(v1::Layer& layer, const Shape& other) {
  switch (layer.kind_case()) {
    case v1::Layer::kConv2D:
      return InferConv2d(*layer.mutable_conv2d());
    case v1::Layer::kMaxPool2D:
      return InferPool2d(*layer.mutable_max_pool2d(), shape_);
    case v1::Layer::kAvgPool2D:
      return InferPool2d(*layer.mutable_avg_pool2d(), shape_);
    case v1::Layer::kGlobalAvgPool2D:
      RETURN_IF_ERROR(NeedImages(shape_));
      shape_ = {shape_[0], 1, 1};
      break;
    case v1::Layer::kLinear:
      return InferLinear(layer.linear());
    case v1::Layer::kBatchNorm:
      return InferBatchNorm(layer.batch_norm());
    case v1::Layer::kLayerNorm:
      return InferLayerNorm(*layer.mutable_layer_norm());
    case v1::Layer::kAdd:
    case v1::Layer::kMultiply:
      return Broadcast(other, shape_);
    case v1::Layer::kConcat:
      return Concatenate(*layer.mutable_concat(), other, shape_);
    case v1::Layer::kSoftmax:
      return ResolveDim(*layer.mutable_softmax(), shape_);
    case v1::Layer::kReshape:
      return Reshape(*layer.mutable_reshape(), shape_);
    case v1::Layer::kFlatten:
      shape_ = {ElementCount(shape_)};
      break;
    case v1::Layer::kEmbedding:
      return BadInput("an embedding must be the first layer; move it there");
    default:  // The others work element by element.
      break;
  }
  return absl::OkStatus();
}

absl::Status GraphBuilder::InferConv2d(v1::Layer::Conv2d& conv) {
  Spread(*conv.mutable_kernel_size(), 1, 1);
  Spread(*conv.mutable_stride(), 1, 1);
  Spread(*conv.mutable_padding(), 0, 0);
  if (!conv.dilation().empty()) Spread(*conv.mutable_dilation(), 1, 1);
  for (int axis = 0; axis < 2; ++axis) {
    if (conv.padding(axis) != kSamePadding) continue;
    const int64_t span =
        int64_t{conv.kernel_size(axis) - 1} * (conv.dilation().empty() ? 1 : conv.dilation(axis));
    if (span % 2 != 0 || span > INT32_MAX || conv.stride(axis) != 1) {
      return BadInput("`padding: same` needs an odd kernel_size and stride 1; give a number");
    }
    conv.set_padding(axis, static_cast<int>(span / 2));
  }
  RETURN_IF_ERROR(Slide(WindowOf(conv), DilationOf(conv), shape_));
  RETURN_IF_ERROR(
      CheckStated("in_channels", conv.has_in_channels(), conv.in_channels(), shape_[0]));
  const int groups = std::max(conv.groups(), 1);
  if (shape_[0] % groups != 0 || conv.out_channels() % groups != 0) {
    return BadInput("groups is ", groups, "; it must divide both the input's ", shape_[0],
                    " channels and out_channels, ", conv.out_channels());
  }
  const Shape weight = {conv.out_channels(), shape_[0] / groups, conv.kernel_size(0),
                        conv.kernel_size(1)};
  shape_[0] = conv.out_channels();
  return AddWeights(weight, conv.bias() ? Shape{shape_[0]} : Shape());
}

absl::Status GraphBuilder::InferLinear(const v1::Layer::Linear& linear) {
  if (shape_.size() != 1) {
    return BadInput("linear needs a vector, but its input has shape ", FormatShape(shape_),
                    "; add `- flatten` before it");
  }
  RETURN_IF_ERROR(
      CheckStated("in_features", linear.has_in_features(), linear.in_features(), shape_[0]));
  const Shape weight = {linear.out_features(), shape_[0]};
  shape_ = {linear.out_features()};
  return AddWeights(weight, linear.bias() ? shape_ : Shape());
}

absl::Status GraphBuilder::InferBatchNorm(const v1::Layer::BatchNorm& norm) {
  const Shape channels = {shape_[0]};
  RETURN_IF_ERROR(
      CheckStated("num_features", norm.has_num_features(), norm.num_features(), shape_[0]));
  if (norm.affine()) RETURN_IF_ERROR(AddWeights(channels, channels));
  RETURN_IF_ERROR(AddParameter("running_mean", channels, v1::Parameter::MEAN));
  return AddParameter("running_var", channels, v1::Parameter::VARIANCE);
}

absl::Status GraphBuilder::InferLayerNorm(v1::Layer::LayerNorm& norm) {
  if (norm.normalized_shape().empty()) norm.add_normalized_shape(static_cast<int>(shape_.back()));
  const Shape tail = ToShape(norm.normalized_shape());
  if (tail.size() > shape_.size() || !std::equal(tail.rbegin(), tail.rend(), shape_.rbegin())) {
    return BadInput("normalized_shape is ", FormatShape(tail),
                    "; it must be the end of the input's ", FormatShape(shape_));
  }
  if (!norm.elementwise_affine()) return absl::OkStatus();
  return AddWeights(tail, norm.bias() ? tail : Shape());
}

absl::Status GraphBuilder::AddWeights(const Shape& weight, const Shape& bias) {
  RETURN_IF_ERROR(AddParameter("weight", weight, v1::Parameter::WEIGHT));
  return bias.empty() ? absl::OkStatus() : AddParameter("bias", bias, v1::Parameter::WEIGHT);
}

absl::Status GraphBuilder::AddParameter(std::string_view suffix, const Shape& shape,
                                        v1::Parameter::Kind kind) {
  const std::string name = absl::StrCat(name_, ".", suffix);
  if (!tensors_.insert(name).second) {
    return BadInput("an earlier layer is also named '", name_, "'; rename one");
  }
  if (ElementCount(shape) > kMaxParameters - parameter_count_) {
    return BadInput("brings the model above ", FormatCount(kMaxParameters), " parameters");
  }
  parameter_count_ += ElementCount(shape);
  graph_.mutable_nodes()->rbegin()->add_parameters(graph_.parameters_size());
  v1::Parameter& parameter = *graph_.add_parameters();
  parameter.set_name(name);
  parameter.mutable_shape()->Assign(shape.begin(), shape.end());
  parameter.set_kind(kind);
  return absl::OkStatus();
}

}  // namespace accrual

#include "worker/model/graph_builder.h"

#include <algorithm>
#include <set>

#include "common/shape.h"
#include "common/status.h"
#include "common/text.h"

namespace accrual {
namespace {

using Pair = google::protobuf::RepeatedField<int32_t>;

// Parameters start on 256 bytes, which GPU libraries assume.
constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxValuesPerExample = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxParameters = int64_t{1} << 36;
// Class numbers travel as float32.
constexpr int64_t kMaxClasses = int64_t{1} << 24;
constexpr int kSamePadding = -1;

// Makes height and width of one value, or of none.
void Spread(Pair& pair, int height, int width) {
  if (pair.empty()) {
    pair.Add(height);
    pair.Add(width);
  } else if (pair.size() == 1) {
    pair.Add(int{pair[0]});
  }
}

class GraphBuilder {
 public:
  explicit GraphBuilder(const v1::Model& model) : shape_(ToShape(model.input())) {
    graph_.mutable_input_shape()->Assign(shape_.begin(), shape_.end());
  }

  absl::Status Add(const v1::Layer& layer) {
    v1::Node& node = *graph_.add_nodes();
    *node.mutable_layer() = layer;
    RETURN_IF_ERROR(Infer(*node.mutable_layer()));
    RETURN_IF_ERROR(CheckValueCount());
    node.mutable_output_shape()->Assign(shape_.begin(), shape_.end());
    return absl::OkStatus();
  }

  absl::Status CheckValueCount() const {
    if (ElementCount(shape_) <= kMaxValuesPerExample) return absl::OkStatus();
    return BadInput("shape ", FormatShape(shape_), " has more than ",
                    FormatCount(kMaxValuesPerExample), " values for each example; make it smaller");
  }

  const Shape& shape() const { return shape_; }
  const v1::Graph& graph() const { return graph_; }

 private:
  absl::Status Infer(v1::Layer& layer) {
    switch (layer.kind_case()) {
      case v1::Layer::kConv2D:
        return InferConv2d(*layer.mutable_conv2d());
      case v1::Layer::kMaxPool2D:
        return InferPool2d(*layer.mutable_max_pool2d());
      case v1::Layer::kAvgPool2D:
        return InferPool2d(*layer.mutable_avg_pool2d());
      case v1::Layer::kLinear:
        return InferLinear(layer.linear());
      case v1::Layer::kFlatten:
        shape_ = {ElementCount(shape_)};
        break;
      case v1::Layer::kRelu:
      case v1::Layer::kDropout:
      case v1::Layer::KIND_NOT_SET:
        break;
    }
    return absl::OkStatus();
  }

  absl::Status InferConv2d(v1::Layer::Conv2d& conv) {
    Spread(*conv.mutable_kernel_size(), 1, 1);
    Spread(*conv.mutable_stride(), 1, 1);
    Spread(*conv.mutable_padding(), 0, 0);
    for (int axis = 0; axis < 2; ++axis) {
      if (conv.padding(axis) != kSamePadding) continue;
      if (conv.kernel_size(axis) % 2 == 0 || conv.stride(axis) != 1) {
        return BadInput("`padding: same` needs an odd kernel_size and stride 1; give a number");
      }
      conv.set_padding(axis, conv.kernel_size(axis) / 2);
    }
    RETURN_IF_ERROR(Slide(conv));
    if (conv.has_in_channels() && conv.in_channels() != shape_[0]) {
      return BadInput("in_channels is ", conv.in_channels(), ", but the input has ", shape_[0],
                      "; correct it, or leave it out");
    }
    const Shape weight = {conv.out_channels(), shape_[0], conv.kernel_size(0), conv.kernel_size(1)};
    shape_[0] = conv.out_channels();
    return AddParameters(conv.name(), weight, conv.bias());
  }

  template <typename Pool>
  absl::Status InferPool2d(Pool& pool) {
    Spread(*pool.mutable_kernel_size(), 1, 1);
    Spread(*pool.mutable_stride(), pool.kernel_size(0), pool.kernel_size(1));
    Spread(*pool.mutable_padding(), 0, 0);
    if (pool.padding(0) > pool.kernel_size(0) / 2 || pool.padding(1) > pool.kernel_size(1) / 2) {
      return BadInput("padding must be at most half of kernel_size");
    }
    return Slide(pool);
  }

  template <typename Windowed>
  absl::Status Slide(const Windowed& layer) {
    if (shape_.size() != 3) {
      return BadInput("needs images of [channels, height, width], but its input has shape ",
                      FormatShape(shape_), "; put it before any flatten, and check model.input");
    }
    const Shape input = shape_;
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t room =
          input[axis + 1] + 2 * int64_t{layer.padding(axis)} - layer.kernel_size(axis);
      if (room < 0) {
        return BadInput("kernel_size ", FormatShape(layer.kernel_size()),
                        " does not fit its input ", FormatShape(input),
                        "; use a smaller kernel, more padding or less pooling");
      }
      shape_[axis + 1] = room / layer.stride(axis) + 1;
    }
    return absl::OkStatus();
  }

  absl::Status InferLinear(const v1::Layer::Linear& linear) {
    if (shape_.size() != 1) {
      return BadInput("linear needs a vector, but its input has shape ", FormatShape(shape_),
                      "; add `- flatten` before it");
    }
    if (linear.has_in_features() && linear.in_features() != shape_[0]) {
      return BadInput("in_features is ", linear.in_features(), ", but the input has ", shape_[0],
                      "; correct it, or leave it out");
    }
    const Shape weight = {linear.out_features(), shape_[0]};
    shape_ = {linear.out_features()};
    return AddParameters(linear.name(), weight, linear.bias());
  }

  // A layer without a name gets its index, as in torch.nn.Sequential.
  absl::Status AddParameters(const std::string& given, const Shape& weight, bool bias) {
    const std::string name = given.empty() ? absl::StrCat(graph_.nodes_size() - 1) : given;
    if (!names_.insert(name).second) {
      return BadInput("an earlier layer is also named '", name, "'; rename one");
    }
    if (ElementCount(weight) > kMaxParameters - graph_.size()) {
      return BadInput("brings the model above ", FormatCount(kMaxParameters), " parameters");
    }
    AddParameter(name + ".weight", weight);
    if (bias) AddParameter(name + ".bias", {weight[0]});
    return absl::OkStatus();
  }

  void AddParameter(const std::string& name, const Shape& shape) {
    graph_.mutable_nodes()->rbegin()->add_parameters(graph_.parameters_size());
    v1::Parameter& parameter = *graph_.add_parameters();
    parameter.set_name(name);
    parameter.mutable_shape()->Assign(shape.begin(), shape.end());
    parameter.set_offset(graph_.size());
    graph_.set_size(graph_.size() +
                    (ElementCount(shape) + kAlignment - 1) / kAlignment * kAlignment);
  }

  v1::Graph graph_;
  Shape shape_;  // Of the last layer's output.
  std::set<std::string> names_;
};

absl::Status CheckOutput(const v1::Graph& graph, const Shape& output, v1::Job::Loss loss) {
  if (graph.parameters().empty()) return BadInput("has nothing to train; add a linear layer");
  if (loss != v1::Job::CROSS_ENTROPY) return absl::OkStatus();
  if (output.size() != 1) {
    return BadInput("cross_entropy needs one output for each class, but the last layer gives ",
                    FormatShape(output), "; end with flatten and linear");
  }
  if (output[0] < 2 || output[0] > kMaxClasses) {
    return BadInput("cross_entropy needs 2 to ", FormatCount(kMaxClasses), " outputs, not ",
                    output[0], "; for one output, use `loss: bce_with_logits` or `loss: mse`");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file) {
  const v1::Model& model = file.job.model();
  GraphBuilder builder(model);
  RETURN_IF_ERROR(Annotate(builder.CheckValueCount(), file.locations.Describe("model.input")));
  for (int i = 0; i < model.layers_size(); ++i) {
    RETURN_IF_ERROR(Annotate(builder.Add(model.layers(i)),
                             file.locations.Describe(absl::StrCat("model.layers.", i))));
  }
  RETURN_IF_ERROR(Annotate(CheckOutput(builder.graph(), builder.shape(), file.job.loss()),
                           file.locations.Describe("model.layers")));
  return builder.graph();
}

}  // namespace accrual

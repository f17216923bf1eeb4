#include "model/onnx/export.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/columns.h"
#include "common/tensor/graph.h"
#include "model/onnx/export_columns.h"
#include "model/onnx/node_writer.h"
#include "proto/onnx.pb.h"

namespace accrual {
namespace {

// The first to have Gelu, and its format version.
constexpr int kOpset = 20;
constexpr int kIrVersion = 9;
constexpr int kLookupOpset = 2;
// Protobuf reads no message of 2 GiB.
constexpr size_t kMaxInlineBytes = 2'000'000'000;

template <typename Windowed>
onnx::Node& SetWindow(onnx::Node& node, const Windowed& layer) {
  SetIntegers(node, "kernel_shape", ToShape(layer.kernel_size()));
  SetIntegers(node, "strides", ToShape(layer.stride()));
  SetIntegers(node, "pads",
              {layer.padding(0), layer.padding(1), layer.padding(0), layer.padding(1)});
  return node;
}

class Writer : onnx::NodeWriter {
 public:
  Writer(const v1::Graph& graph, const ExportOptions& options, onnx::Graph& out)
      : NodeWriter(out), model_(graph), options_(options) {}

  void Write() {
    const Shape input = ToShape(model_.input_shape());
    const auto type = options_.offsets.empty() ? onnx::Tensor::FLOAT : onnx::Tensor::DOUBLE;
    // An embedding may have no numbers beside it.
    Names values = {""};
    if (ElementCount(input) > 0)
      values = {Scale(onnx::WriteInputs(options_.preprocessing, input, type, *this))};
    for (int i = 0; i < model_.nodes_size(); ++i) {
      const v1::Node& node = model_.nodes(i);
      Names inputs;
      for (const int value : InputsOf(model_, i)) inputs.push_back(values[value]);
      for (const int index : node.parameters()) inputs.push_back(model_.parameters(index).name());
      AddLayer(node, inputs);
      values.push_back(latest());
    }
    graph().mutable_nodes()->rbegin()->set_outputs(0, "output");
    Describe("output", onnx::Tensor::FLOAT, OutputShape(model_), *graph().add_outputs());
  }

 private:
  std::string Scale(std::string scaled) {
    const std::vector<Scaling>& scalings = options_.scalings;
    Shape shape(model_.input_shape_size(), 1);
    shape[0] = std::ssize(scalings);
    if (!options_.offsets.empty()) {
      Add("Sub", {scaled, Doubles(shape, options_.offsets)});
      scaled = Add("Cast", {latest()}, "to", onnx::Tensor::FLOAT);
    }
    for (const auto part : {&Scaling::factor, &Scaling::shift}) {
      const bool factor = part == &Scaling::factor;
      std::vector<float> values;
      values.reserve(scalings.size());
      for (const Scaling& scaling : scalings) values.push_back(scaling.*part);
      if (std::ranges::count(values, factor ? 1 : 0) == std::ssize(values)) continue;
      scaled = Add(factor ? "Mul" : "Add", {scaled, Constant(shape, values)}).outputs(0);
    }
    return scaled;
  }

  void AddLayer(const v1::Node& node, Names inputs) {
    const v1::Layer& layer = node.layer();
    Shape shape = ToShape(node.output_shape());
    switch (layer.kind_case()) {
      case v1::Layer::kConv2D: {
        const v1::Layer::Conv2d& conv = layer.conv2d();
        onnx::Node& added = SetWindow(Add("Conv", inputs), conv);
        if (!conv.dilation().empty()) SetIntegers(added, "dilations", ToShape(conv.dilation()));
        return SetInteger(added, "group", std::max(conv.groups(), 1));
      }
      case v1::Layer::kMaxPool2D:
        SetWindow(Add("MaxPool", inputs), layer.max_pool2d());
        return;
      case v1::Layer::kAvgPool2D:
        return SetInteger(SetWindow(Add("AveragePool", inputs), layer.avg_pool2d()),
                          "count_include_pad", layer.avg_pool2d().count_include_pad() ? 1 : 0);
      case v1::Layer::kLinear:
        return SetInteger(Add("Gemm", inputs), "transB", 1);
      case v1::Layer::kBatchNorm: {
        if (!layer.batch_norm().affine()) {
          inputs.insert(inputs.begin() + 1, {Filled({shape[0]}, 1), Filled({shape[0]}, 0)});
        }
        onnx::Node& added = Add("BatchNormalization", inputs);
        SetReal(added, "epsilon", layer.batch_norm().eps());
        return SetReal(added, "momentum", 1 - layer.batch_norm().momentum());
      }
      case v1::Layer::kLayerNorm: {
        const v1::Layer::LayerNorm& norm = layer.layer_norm();
        if (!norm.elementwise_affine())
          inputs.push_back(Filled(ToShape(norm.normalized_shape()), 1));
        onnx::Node& added = Add("LayerNormalization", inputs);
        SetReal(added, "epsilon", norm.eps());
        return SetInteger(added, "axis", -norm.normalized_shape_size());
      }
      case v1::Layer::kConcat:
        return SetInteger(Add("Concat", inputs), "axis", layer.concat().dim());
      case v1::Layer::kSoftmax:
        return SetInteger(Add("Softmax", inputs), "axis", layer.softmax().dim());
      case v1::Layer::kGelu:
        return AddAttribute(Add("Gelu", inputs), "approximate", onnx::Attribute::STRING)
            .set_text(layer.gelu().approximate() == v1::Layer::Gelu::TANH ? "tanh" : "none");
      case v1::Layer::kReshape:
        shape.insert(shape.begin(), -1);
        return Plain("Reshape", {inputs[0], Integers({std::ssize(shape)}, shape)});
      case v1::Layer::kEmbedding: {
        Names parts = onnx::WriteLookups(model_, options_.tables, *this);
        if (!inputs[0].empty()) parts.push_back(inputs[0]);
        return SetInteger(Add("Concat", parts), "axis", 1);
      }
      case v1::Layer::kSilu:
        return Plain("Mul", {inputs[0], Add("Sigmoid", inputs).outputs(0)});
      case v1::Layer::kRelu6:
        return Plain("Clip", {inputs[0], Filled({}, 0), Filled({}, 6)});
      case v1::Layer::kDropout:
        // Without its training_mode input, this is the identity.
        return Plain("Dropout", {inputs[0], Filled({}, static_cast<float>(layer.dropout().p()))});
      case v1::Layer::KIND_NOT_SET:
        Constant(shape, {node.constant().begin(), node.constant().end()});
        return;
      case v1::Layer::kGlobalAvgPool2D:
        return Plain("GlobalAveragePool", inputs);
      case v1::Layer::kFlatten:
        return Plain("Flatten", inputs);
      case v1::Layer::kAdd:
        return Plain("Add", inputs);
      case v1::Layer::kMultiply:
        return Plain("Mul", inputs);
      case v1::Layer::kRelu:
        return Plain("Relu", inputs);
      case v1::Layer::kTanh:
        return Plain("Tanh", inputs);
      case v1::Layer::kSigmoid:
        return Plain("Sigmoid", inputs);
    }
  }

  void Plain(std::string_view op, const Names& inputs) { Add(op, inputs); }

  const v1::Graph& model_;
  const ExportOptions& options_;
};

void Put(std::string_view key, std::string_view value,
         google::protobuf::RepeatedPtrField<onnx::Entry>& entries) {
  onnx::Entry& entry = *entries.Add();
  entry.set_key(key);
  entry.set_value(value);
}

// The classes, and the columns that each of the inputs takes.
void PutNames(const v1::Preprocessing& preprocessing, onnx::Model& model) {
  std::map<std::string, std::vector<std::string>> lists;
  for (const std::string& name : preprocessing.classes()) lists["classes"].push_back(name);
  const std::vector<ColumnInputs> columns = InputsOfColumns(preprocessing);
  for (int i = 0; i < std::ssize(columns); ++i) {
    if (!columns[i].is_number()) {
      lists[columns[i].Is(v1::ColumnEncoding::ONE_HOT) ? "categories" : "keys"].push_back(
          columns[i].encoding->name());
    } else if (i < preprocessing.columns_size()) {
      lists["columns"].push_back(preprocessing.columns(i));
    }
  }
  for (const auto& [key, names] : lists)
    Put(key, nlohmann::json(names).dump(), *model.mutable_metadata());
}

// As the first bytes of the file.
onnx::Model Preamble() {
  onnx::Model model;
  model.set_ir_version(kIrVersion);
  model.set_producer_name(kOnnxProducer);
  return model;
}

}  // namespace

absl::StatusOr<ExportedModel> ExportOnnx(const v1::Graph& graph, const HostBuffer& weights,
                                         const ExportOptions& options) {
  const size_t table_bytes = onnx::LookupBytes(graph, options.tables);
  if (table_bytes > kMaxInlineBytes) {
    return BadInput("the embedding's rows would take ",
                    FormatCount(static_cast<int64_t>(table_bytes)),
                    " bytes, and an ONNX file holds 2 GB; serve them from the run's `tables` ",
                    "folder, or train fewer with min_count or evict_after_rounds");
  }
  onnx::Model model = Preamble();
  model.set_producer_version(kRelease);
  PutNames(options.preprocessing, model);
  model.mutable_graph()->set_name(options.name);
  Writer(graph, options, *model.mutable_graph()).Write();
  model.add_opsets()->set_version(kOpset);
  if (std::ranges::any_of(model.graph().nodes(), &onnx::Node::has_domain)) {
    onnx::Model::Opset& lookups = *model.add_opsets();
    lookups.set_domain(onnx::kLookupDomain);
    lookups.set_version(kLookupOpset);
  }

  const bool external = weights.bytes().size() + table_bytes > kMaxInlineBytes;
  for (const v1::Parameter& parameter : graph.parameters()) {
    onnx::Tensor& tensor = *model.mutable_graph()->add_initializers();
    tensor.set_name(parameter.name());
    tensor.set_type(onnx::Tensor::FLOAT);
    *tensor.mutable_dims() = parameter.shape();
    const size_t offset = parameter.offset() * sizeof(float);
    const size_t length = ElementCount(parameter.shape()) * sizeof(float);
    if (external) {
      tensor.set_is_external(true);
      Put("location", options.external_file, *tensor.mutable_external());
      Put("offset", absl::StrCat(offset), *tensor.mutable_external());
      Put("length", absl::StrCat(length), *tensor.mutable_external());
    } else {
      tensor.set_raw(weights.bytes().substr(offset, length));
    }
  }
  return ExportedModel{model.SerializeAsString(), external};
}

bool IsOwnExport(std::string_view file) { return file.starts_with(Preamble().SerializeAsString()); }

}  // namespace accrual

#include "model/onnx/node_writer.h"

namespace accrual::onnx {

Attribute& AddAttribute(Node& node, std::string_view name, Attribute::Type type) {
  Attribute& attribute = *node.add_attributes();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

void SetInteger(Node& node, std::string_view name, int64_t value) {
  AddAttribute(node, name, Attribute::INT).set_integer(value);
}

void SetReal(Node& node, std::string_view name, double value) {
  AddAttribute(node, name, Attribute::FLOAT).set_real(static_cast<float>(value));
}

void SetIntegers(Node& node, std::string_view name, const Shape& values) {
  AddAttribute(node, name, Attribute::INTS)
      .mutable_integers()
      ->Assign(values.begin(), values.end());
}

void Describe(std::string_view name, Tensor::Type type, const Shape& example, Port& port) {
  port.set_name(name);
  Port::TensorType& tensor = *port.mutable_type()->mutable_tensor();
  tensor.set_type(type);
  tensor.mutable_shape()->add_dims()->set_symbol("batch");
  for (const int64_t size : example) tensor.mutable_shape()->add_dims()->set_size(size);
}

Node& NodeWriter::Add(std::string_view op, const Names& inputs) {
  Node& node = *graph_.add_nodes();
  node.set_op(op);
  node.set_name(absl::StrCat("/accrual/", graph_.nodes_size(), "/", op));
  node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  node.add_outputs(node.name() + "/output");
  return node;
}

std::string NodeWriter::Add(std::string_view op, const Names& inputs, std::string_view name,
                            int64_t value) {
  SetInteger(Add(op, inputs), name, value);
  return latest();
}

Tensor& NodeWriter::AddTensor(Tensor::Type type, const Shape& shape) {
  Tensor& tensor = *AddAttribute(Add("Constant", {}), "value", Attribute::TENSOR).mutable_tensor();
  tensor.set_type(type);
  tensor.mutable_dims()->Assign(shape.begin(), shape.end());
  return tensor;
}

std::string NodeWriter::Constant(const Shape& shape, const std::vector<float>& values) {
  AddTensor(Tensor::FLOAT, shape).mutable_floats()->Assign(values.begin(), values.end());
  return latest();
}

std::string NodeWriter::Doubles(const Shape& shape, const std::vector<double>& values) {
  AddTensor(Tensor::DOUBLE, shape).mutable_doubles()->Assign(values.begin(), values.end());
  return latest();
}

std::string NodeWriter::Integers(const Shape& shape, const std::vector<int64_t>& values) {
  AddTensor(Tensor::INT64, shape).mutable_int64s()->Assign(values.begin(), values.end());
  return latest();
}

std::string NodeWriter::Filled(const Shape& shape, float value) {
  return Constant(shape, std::vector<float>(ElementCount(shape), value));
}

}  // namespace accrual::onnx

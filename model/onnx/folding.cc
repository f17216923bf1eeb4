#include "model/onnx/folding.h"

#include <algorithm>
#include <array>
#include <set>

#include "common/base/status.h"
#include "model/onnx/attributes.h"

namespace accrual::onnx {
namespace {

// Limits a generated tensor, since a few bytes of the file can request any size.
constexpr int64_t kMaxGeneratedElements = 1 << 22;

constexpr std::array kFoldable = {"Cast",   "CastLike", "Concat",  "Constant",  "ConstantOfShape",
                                  "Expand", "Flatten",  "Gather",  "Identity",  "Reshape",
                                  "Shape",  "Slice",    "Squeeze", "Transpose", "Unsqueeze"};

// Counts a negative position from the end, and keeps it within [0, size].
int64_t Position(int64_t position, int64_t size) {
  return std::clamp<int64_t>(position < 0 ? position + size : position, 0, size);
}

absl::StatusOr<std::set<int64_t>> ResolveAxes(const Shape& axes, int64_t rank) {
  std::set<int64_t> resolved;
  for (const int64_t axis : axes) {
    if (axis < -rank || axis >= rank || !resolved.insert(Position(axis, rank)).second) {
      return BadInput("has the axes ", FormatShape(axes), " of ", rank);
    }
  }
  return resolved;
}

absl::StatusOr<Shape> Reshape(const Shape& shape, const Shape& target, bool zero_is_size) {
  Shape result = target;
  for (size_t axis = 0; axis < std::min(result.size(), shape.size()); ++axis) {
    if (result[axis] == 0 && !zero_is_size) result[axis] = shape[axis];
  }
  const auto positive = [&] {
    return std::ranges::all_of(result, [](int64_t n) { return n > 0; });
  };
  if (const auto open = std::ranges::find(result, -1); open != result.end()) {
    *open = 1;
    if (positive()) *open = ElementCount(shape) / ElementCount(result);
  }
  if (positive() && ElementCount(result) == ElementCount(shape)) return result;
  return BadInput("cannot make ", FormatShape(target), " of ", FormatShape(shape));
}

absl::StatusOr<Constant> Literal(const Attributes& attributes, ModelFolder& folder) {
  if (const Attribute* value = attributes.Find("value")) return ReadTensor(value->tensor(), folder);
  if (attributes.Find("value_ints")) return Constant::Of(attributes.Integers("value_ints"));
  if (const Attribute* value = attributes.Find("value_int")) {
    return Constant{
        .shape = {}, .values = Constant::Of({value->integer()}).values, .type = Tensor::INT64};
  }
  if (const Attribute* value = attributes.Find("value_float")) {
    return Constant{{}, HostBuffer::Filled(1, value->real())};
  }
  const Attribute* value = attributes.Find("value_floats");
  if (value == nullptr) return BadInput("holds no numbers");
  Constant constant{{value->reals_size()}, HostBuffer::Allocate(value->reals_size())};
  std::ranges::copy(value->reals(), constant.values.data());
  return constant;
}

absl::StatusOr<Constant> Repeat(const Constant& value, const Constant& sizes) {
  Shape shape = sizes.Integers();
  if (value.shape.size() > shape.size())
    shape.insert(shape.begin(), value.shape.size() - shape.size(), 1);
  if (value.values.size() != 1 || std::ranges::any_of(shape, [](int64_t n) { return n < 1; }) ||
      ElementCount(shape) > kMaxGeneratedElements) {
    return BadInput("can only repeat one value, up to ", kMaxGeneratedElements, " times");
  }
  return Constant{.shape = shape,
                  .values = HostBuffer::Filled(ElementCount(shape), value.values.data()[0]),
                  .type = value.type,
                  .stored = value.stored};
}

// Concat, Gather and Slice, on vectors.
absl::StatusOr<Constant> Pick(const std::string& op, const Constants& inputs,
                              const Constant& from) {
  const int64_t size = std::ssize(from.values.span());
  const auto integers = [&](size_t i) {
    const std::optional<Constant> input = i < inputs.size() ? inputs[i] : std::nullopt;
    return input ? input->Integers() : Shape();
  };
  std::vector<float> picked;
  std::optional<Shape> shape;
  bool stored = false;
  for (size_t i = 0; i < (op == "Concat" ? inputs.size() : 1); ++i) {
    const std::optional<Constant>& part = inputs[i];
    if (!part || part->shape.size() != 1 || picked.size() > kMaxGeneratedElements) {
      return BadInput("works only on short vectors");
    }
    stored |= part->stored;
    if (op == "Concat")
      picked.insert(picked.end(), part->values.span().begin(), part->values.span().end());
  }
  if (op == "Gather") {
    for (const int64_t index : integers(1)) {
      if (index < -size || index >= size) return BadInput("has no element ", index);
      picked.push_back(from.values.data()[Position(index, size)]);
    }
    if (const auto& indices = inputs.back(); inputs.size() == 2 && indices) shape = indices->shape;
  } else if (op == "Slice") {
    if (integers(1).size() != 1 || integers(2).size() != 1 ||
        (!integers(4).empty() && integers(4) != Shape{1})) {
      return BadInput("works only with one start, one end and a step of 1");
    }
    for (int64_t i = Position(integers(1)[0], size); i < Position(integers(2)[0], size); ++i) {
      picked.push_back(from.values.data()[i]);
    }
  }
  Constant result{shape.value_or(Shape{std::ssize(picked)}), HostBuffer::Allocate(picked.size())};
  result.type = from.type;
  result.stored = stored;
  std::ranges::copy(picked, result.values.data());
  return result;
}

}  // namespace

bool CanFold(std::string_view op) { return std::ranges::find(kFoldable, op) != kFoldable.end(); }

absl::StatusOr<Constant> Fold(const Node& node, const Constants& inputs, ModelFolder& folder) {
  const std::string& op = node.op();
  const Attributes attributes(node);
  if (op == "Constant") return Literal(attributes, folder);
  const std::optional<Constant> first = inputs.empty() ? std::nullopt : inputs[0];
  const std::optional<Constant> second = inputs.size() < 2 ? std::nullopt : inputs[1];
  if (!first) return BadInput("has no input");

  if (op == "Shape") {
    const int64_t rank = std::ssize(first->shape);
    const int64_t start = Position(attributes.Integer("start", 0), rank);
    const int64_t end = std::max(start, Position(attributes.Integer("end", rank), rank));
    return Constant::Of({first->shape.begin() + start, first->shape.begin() + end});
  }
  if (op == "Identity") {
    // The older exporter stores equal tensors once, and makes the others of that under their names.
    Constant copy = *first;
    copy.name.clear();
    return copy;
  }
  if (op == "Cast") return first->Cast(attributes.Integer("to", 0));
  if (op == "CastLike") return second ? first->Cast(second->type) : BadInput("has no type");
  if (op == "Transpose") {
    if (first->shape.size() == 2 && attributes.Integers("perm", {1, 0}) == Shape{1, 0}) {
      return first->Transposed();
    }
    return BadInput("works only on matrices");
  }
  if (op == "ConstantOfShape") {
    const Constant zero{{}, HostBuffer::Filled(1, 0)};
    ASSIGN_OR_RETURN(Constant value,
                     attributes.Find("value") != nullptr ? Literal(attributes, folder) : zero);
    value.shape.clear();
    return Repeat(value, *first);
  }
  if (op == "Expand") return second ? Repeat(*first, *second) : BadInput("has no shape");
  if (op == "Concat" || op == "Gather" || op == "Slice") return Pick(op, inputs, *first);
  Constant result = *first;
  ASSIGN_OR_RETURN(result.shape, Reshaped(node, first->shape, second));
  return result;
}

absl::StatusOr<Shape> Reshaped(const Node& node, const Shape& shape,
                               const std::optional<Constant>& argument) {
  const Attributes attributes(node);
  const int64_t rank = std::ssize(shape);
  const Shape numbers = argument ? argument->Integers() : attributes.Integers("axes");
  if (numbers.size() > 8) return BadInput("has more than 8 dimensions");
  if (node.op() == "Reshape")
    return Reshape(shape, numbers, attributes.Integer("allowzero", 0) != 0);
  if (node.op() == "Flatten") {
    const int64_t axis = Position(attributes.Integer("axis", 1), rank);
    return Shape{ElementCount(std::span(shape).first(axis)),
                 ElementCount(std::span(shape).subspan(axis))};
  }
  Shape result;
  if (node.op() == "Unsqueeze") {
    ASSIGN_OR_RETURN(const auto axes, ResolveAxes(numbers, rank + std::ssize(numbers)));
    result = shape;
    for (const int64_t axis : axes) result.insert(result.begin() + axis, 1);
    return result;
  }
  ASSIGN_OR_RETURN(const auto axes, ResolveAxes(numbers, rank));
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] != 1 || (!axes.empty() && !axes.contains(axis))) result.push_back(shape[axis]);
  }
  return result;
}

}  // namespace accrual::onnx

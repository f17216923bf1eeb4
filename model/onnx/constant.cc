#include "model/onnx/constant.h"

#include <absl/strings/numbers.h>
#include <hwy/base.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "common/base/files.h"
#include "common/base/status.h"
#include "data/array/array.h"

namespace accrual::onnx {
namespace {

constexpr int kMaxRank = 8;

std::optional<ElementType> TypeOf(Tensor::Type type) {
  using enum ElementType;
  static const std::map<Tensor::Type, ElementType> kTypes = {
      {Tensor::BOOL, kUint8},        {Tensor::UINT8, kUint8},   {Tensor::INT8, kInt8},
      {Tensor::INT32, kInt32},       {Tensor::INT64, kInt64},   {Tensor::FLOAT16, kFloat16},
      {Tensor::BFLOAT16, kBfloat16}, {Tensor::FLOAT, kFloat32}, {Tensor::DOUBLE, kFloat64}};
  return kTypes.contains(type) ? std::optional(kTypes.at(type)) : std::nullopt;
}

template <typename T>
std::pair<double, double> RangeOf() {
  return {std::numeric_limits<T>::min(), static_cast<double>(std::numeric_limits<T>::max())};
}

// The least and the greatest value, if the type is one of whole numbers.
std::optional<std::pair<double, double>> IntegerRange(int64_t type) {
  static const std::map<int64_t, std::pair<double, double>> kRanges = {
      {Tensor::UINT8, RangeOf<uint8_t>()},   {Tensor::INT8, RangeOf<int8_t>()},
      {Tensor::UINT16, RangeOf<uint16_t>()}, {Tensor::INT16, RangeOf<int16_t>()},
      {Tensor::UINT32, RangeOf<uint32_t>()}, {Tensor::INT32, RangeOf<int32_t>()},
      {Tensor::UINT64, RangeOf<uint64_t>()}, {Tensor::INT64, RangeOf<int64_t>()}};
  return kRanges.contains(type) ? std::optional(kRanges.at(type)) : std::nullopt;
}

absl::StatusOr<Bytes> ExternalBytes(const Tensor& tensor, ModelFolder& folder) {
  std::filesystem::path location;
  uint64_t offset = 0;
  uint64_t length = UINT64_MAX;
  for (const Entry& entry : tensor.external()) {
    if (entry.key() == "location") location = entry.value();
    if ((entry.key() == "offset" && !absl::SimpleAtoi(entry.value(), &offset)) ||
        (entry.key() == "length" && !absl::SimpleAtoi(entry.value(), &length))) {
      return BadInput("has a damaged ", entry.key(), "; export the model again");
    }
  }
  if (location.empty() || location.is_absolute() || std::ranges::count(location, "..") > 0) {
    return BadInput("keeps its data in '", location.string(), "', outside the model's folder; ",
                    "export the model again, with its data beside it");
  }
  absl::StatusOr<Bytes> file = folder.Map(location);
  if (absl::IsUnavailable(file.status())) return file;
  if (!file.ok()) return BadInput(file.status().message(), ", and keep that file beside the model");
  file->view = file->view.substr(std::min<uint64_t>(offset, file->view.size()), length);
  return file;
}

template <typename T>
Bytes BytesOf(const google::protobuf::RepeatedField<T>& values) {
  return {{reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}, nullptr};
}

absl::StatusOr<Bytes> StoredBytes(const Tensor& tensor, ElementType type, ModelFolder& folder) {
  if (tensor.is_external()) return ExternalBytes(tensor, folder);
  if (tensor.has_raw()) return Bytes{tensor.raw(), nullptr};
  if (type == ElementType::kFloat32) return BytesOf(tensor.floats());
  if (type == ElementType::kFloat64) return BytesOf(tensor.doubles());
  if (type == ElementType::kInt64) return BytesOf(tensor.int64s());
  const auto narrowed = std::make_shared<std::string>();
  for (const int32_t& value : tensor.int32s()) {
    narrowed->append(reinterpret_cast<const char*>(&value), ElementBytes(type));
  }
  return Bytes{*narrowed, narrowed};
}

}  // namespace

bool IsFloatingPoint(int64_t type) {
  return type == Tensor::FLOAT || type == Tensor::FLOAT16 || type == Tensor::DOUBLE ||
         type == Tensor::BFLOAT16;
}

Constant Constant::Of(const Shape& numbers) {
  Constant constant{{std::ssize(numbers)}, HostBuffer::Allocate(numbers.size())};
  constant.type = Tensor::INT64;
  std::ranges::transform(numbers, constant.values.data(),
                         [](int64_t number) { return static_cast<float>(number); });
  return constant;
}

bool Constant::IsAll(float value) const {
  return std::ranges::all_of(values.span(), [&](float own) { return own == value; });
}

Shape Constant::Integers() const {
  Shape numbers;
  for (const float value : values.span()) {
    numbers.push_back(static_cast<int64_t>(std::fmin(std::fmax(value, -0x1p40F), 0x1p40F)));
  }
  return numbers;
}

Constant Constant::Transposed() const {
  Constant result = *this;
  result.shape = {shape[1], shape[0]};
  result.values = HostBuffer::Allocate(values.size());
  result.transposed = !transposed;
  for (size_t i = 0; i < values.size(); ++i) {
    result.values.data()[i % shape[1] * shape[0] + i / shape[1]] = values.data()[i];
  }
  return result;
}

Constant Constant::Rounded() const {
  Constant result = *this;
  if (type != Tensor::FLOAT16 && type != Tensor::BFLOAT16) return result;
  result.values = values.Copy();
  for (float& value : result.values.span()) {
    value = type == Tensor::FLOAT16 ? hwy::F32FromF16(hwy::F16FromF32(value))
                                    : hwy::F32FromBF16(hwy::BF16FromF32(value));
  }
  return result;
}

absl::StatusOr<Constant> Constant::Cast(int64_t to) const {
  if (to == type) return *this;
  const auto range = IntegerRange(to);
  if (!range && !IsFloatingPoint(to) && to != Tensor::BOOL) {
    return BadInput("works only to floats of 16 bits or more, integers and booleans");
  }
  Constant result = Rounded();
  result.type = static_cast<Tensor::Type>(to);
  if (IsFloatingPoint(to)) return result;
  result.values = result.values.Copy();
  for (float& value : result.values.span()) {
    value = range ? std::trunc(value) : static_cast<float>(value != 0);
    if (range && !(value >= range->first && value <= range->second)) {
      return BadInput("has the value ", value, ", which its new type cannot hold");
    }
  }
  return result;
}

absl::StatusOr<Constant> ReadTensor(const Tensor& tensor, ModelFolder& folder) {
  const std::optional<ElementType> type = TypeOf(tensor.type());
  if (!type) return BadInput("has a type other than floats and integers; export a float32 model");
  const Shape shape = ToShape(tensor.dims());
  const auto plausible = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  if (shape.size() > kMaxRank || !std::ranges::all_of(shape, plausible)) {
    return BadInput("has more than ", kMaxRank, " dimensions, or one beyond 2^31; is it damaged?");
  }
  ASSIGN_OR_RETURN(const Bytes bytes, StoredBytes(tensor, *type, folder));
  if (ElementCount(Shape{ElementCount(shape), ElementBytes(*type)}) != std::ssize(bytes.view)) {
    return BadInput("has ", bytes.view.size(), " bytes, which do not fit its shape ",
                    FormatShape(shape), "; copy or export the model again");
  }
  Constant constant{shape, HostBuffer::Allocate(ElementCount(shape))};
  constant.type = tensor.type();
  Array{*type, /*big_endian=*/false, shape, bytes}.Read(0, constant.values.span());
  return constant;
}

}  // namespace accrual::onnx

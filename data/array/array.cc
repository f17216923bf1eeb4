#include "data/array/array.h"

#include <fmt/format.h>
#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "common/base/text.h"

namespace accrual {
namespace {

template <typename Function>
auto WithType(ElementType type, Function function) {
  switch (type) {
    case ElementType::kUint8:
      return function(uint8_t{});
    case ElementType::kInt8:
      return function(int8_t{});
    case ElementType::kUint16:
      return function(uint16_t{});
    case ElementType::kInt16:
      return function(int16_t{});
    case ElementType::kUint32:
      return function(uint32_t{});
    case ElementType::kInt32:
      return function(int32_t{});
    case ElementType::kUint64:
      return function(uint64_t{});
    case ElementType::kInt64:
      return function(int64_t{});
    case ElementType::kFloat16:
      return function(hwy::float16_t{});
    case ElementType::kBfloat16:
      return function(hwy::bfloat16_t{});
    case ElementType::kFloat32:
      return function(float{});
    case ElementType::kFloat64:
      break;
  }
  return function(double{});
}

// A file's data need not be aligned.
template <typename T, bool kSwap, typename Value>
void Convert(const char* __restrict bytes, Value* __restrict values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    std::array<char, sizeof(T)> raw;
    std::memcpy(raw.data(), bytes + i * sizeof(T), sizeof(T));
    if constexpr (kSwap && sizeof(T) > 1) std::ranges::reverse(raw);
    values[i] = hwy::ConvertScalarTo<Value>(std::bit_cast<T>(raw));
  }
}

template <typename T, typename Value>
void ReadAs(const Array& array, int64_t first, std::span<Value> values) {
  const char* start = array.bytes.view.data() + first * sizeof(T);
  (array.big_endian ? Convert<T, true, Value> : Convert<T, false, Value>)(start, values.data(),
                                                                          values.size());
}

}  // namespace

int ElementBytes(ElementType type) {
  return WithType(type, [](auto zero) { return static_cast<int>(sizeof(zero)); });
}

void Array::Read(int64_t first, std::span<float> values) const {
  WithType(type, [&]<typename T>(T) { ReadAs<T>(*this, first, values); });
}

void Array::ReadWide(int64_t first, std::span<double> values) const {
  WithType(type, [&]<typename T>(T) { ReadAs<T>(*this, first, values); });
}

std::string Array::Text(int64_t index) const {
  return WithType(type, [&]<typename T>(T) {
    std::conditional_t<sizeof(T) < 4, float, T> value{};
    ReadAs<T>(*this, index, std::span<decltype(value)>(&value, 1));
    return fmt::format("{}", value);
  });
}

absl::Status CheckSize(const Array& array, uint64_t size) {
  if (array.shape.empty() || ElementCount(array.shape) == 0) {
    return BadInput("has shape ", FormatShape(array.shape), ", so it holds no rows of data");
  }
  const int64_t needed = ElementCount(Shape{ElementCount(array.shape), ElementBytes(array.type)});
  const auto present = static_cast<int64_t>(size);
  if (present == needed) return absl::OkStatus();
  return BadInput(present < needed ? "is truncated" : "is longer than its header says", ": shape ",
                  FormatShape(array.shape), " takes ", FormatCount(needed),
                  " bytes, but there are ", FormatCount(present),
                  present < needed ? "; download or save it again" : "; save one array in a file");
}

absl::Status CheckFinite(const Array& array, int64_t first_row) {
  if (array.is_integer()) return absl::OkStatus();
  const auto problem = [](float value) -> std::string_view {
    return std::isfinite(value) ? "" : "which is not a finite float32; drop or fill in the row";
  };
  return CheckValues(array, problem, first_row);
}

}  // namespace accrual

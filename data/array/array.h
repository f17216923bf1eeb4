#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>
#include <string>

#include "common/base/files.h"
#include "common/base/status.h"
#include "common/tensor/shape.h"

namespace accrual {

enum class ElementType : uint8_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
};

int ElementBytes(ElementType type);

// Numbers in row-major order, as stored in a file.
struct Array {
  ElementType type = ElementType::kUint8;
  bool big_endian = false;
  Shape shape;
  Bytes bytes;

  int64_t rows() const { return shape.front(); }
  Shape row_shape() const { return {shape.begin() + 1, shape.end()}; }
  bool is_integer() const { return type < ElementType::kFloat16; }

  // Whether a device can read the bytes as they are.
  bool is_native() const {
    return type == ElementType::kUint8 || (type == ElementType::kFloat32 && !big_endian);
  }

  // Converts the elements from number `first` on.
  void Read(int64_t first, std::span<float> values) const;
  void ReadWide(int64_t first, std::span<double> values) const;
  // One element, with all of its digits.
  std::string Text(int64_t index) const;
};

// Checks that there is at least one row, and that the shape takes exactly `size` bytes.
absl::Status CheckSize(const Array& array, uint64_t size);

// Calls `problem` on each value until it names one, and reports that with its place. The array
// starts at `first_row` of its file.
template <typename Problem>
absl::Status CheckValues(const Array& array, Problem problem, int64_t first_row = 0) {
  std::vector<float> values(ElementCount(array.row_shape()));
  for (int64_t row = 0; row < array.rows(); ++row) {
    array.Read(row * std::ssize(values), values);
    for (const float value : values) {
      if (const std::string_view text = problem(value); !text.empty()) {
        return BadInput("row ", first_row + row, " (counting from 0) holds ", value, ", ", text);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFinite(const Array& array, int64_t first_row = 0);

inline Shape Squeeze(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>

#include "common/files.h"
#include "common/shape.h"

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
};

int ElementBytes(ElementType type);

// Numbers in row-major order, as they lie in a file.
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
};

// Checks that there is at least one row, and that the bytes are exactly those of the shape.
absl::Status CheckSize(const Array& array);

}  // namespace accrual

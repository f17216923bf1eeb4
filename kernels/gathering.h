#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/host_device.h"

namespace accrual {

// Rows of a data set, wherever they lie, to be packed into a minibatch of floats.
struct Gathering {
  static constexpr size_t kMaxRows = 256;

  std::span<const void* const> rows;
  bool bytes = false;  // The elements are uint8, not float32.
  int64_t width = 1;
  // A factor and a shift for each of `channels` equal parts of a row; null leaves it as it is.
  const float* scalings = nullptr;
  int64_t channels = 1;
};

// Element `i` of a row. Rows of float32 are aligned.
ACCRUAL_HOST_DEVICE inline float GatheredValue(const void* row, bool bytes, int64_t i,
                                               const float* scalings, int64_t channel_width) {
  const float value = bytes ? static_cast<float>(static_cast<const uint8_t*>(row)[i])
                            : static_cast<const float*>(row)[i];
  if (scalings == nullptr) return value;
  const float* scaling = scalings + i / channel_width * 2;
  return value * scaling[0] + scaling[1];
}

}  // namespace accrual

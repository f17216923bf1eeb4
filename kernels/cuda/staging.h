#pragma once

#include <absl/status/statusor.h>

#include <array>

#include "kernels/cuda/context.h"
#include "kernels/cuda/kernels.h"
#include "kernels/layer.h"

namespace accrual::cuda {

// Where a convolution or a linear layer keeps bfloat16 copies of its operands: at the start of its
// workspace. At the other precisions it takes no room, and operands are used where they lie.
class Staging {
 public:
  // A tensor and its gradient share a place.
  enum Place : uint8_t { kInput, kWeight, kOutput };

  Staging(const LayerSpec& spec, size_t weight_count)
      : narrow_(spec.precision == Precision::kBf16),
        counts_{static_cast<size_t>(spec.batch * spec.input.count()), weight_count,
                static_cast<size_t>(spec.batch * spec.output.count())} {}

  size_t bytes() const { return OffsetOf(counts_.size()); }

  // The operand as a library should read it.
  absl::StatusOr<const void*> In(const Context& context, Place place, const float* values,
                                 void* workspace) const {
    if (!narrow_) return values;
    void* copy = static_cast<char*>(workspace) + OffsetOf(place);
    RETURN_IF_ERROR(
        CUDA_RUN(context, LaunchNarrow(context.compute(), values, copy, counts_[place])));
    return copy;
  }

  // Has `write(address)` produce `result`.
  template <typename Write>
  absl::Status Out(const Context& context, Place place, float* result, void* workspace,
                   Write write) const {
    if (!narrow_) return write(result);
    void* copy = static_cast<char*>(workspace) + OffsetOf(place);
    RETURN_IF_ERROR(write(copy));
    return CUDA_RUN(context, LaunchWiden(context.compute(), copy, result, counts_[place]));
  }

 private:
  size_t OffsetOf(size_t place) const {
    size_t offset = 0;
    for (size_t i = 0; narrow_ && i < place; ++i) offset += (2 * counts_[i] + 255) / 256 * 256;
    return offset;
  }

  bool narrow_;
  std::array<size_t, 3> counts_;
};

}  // namespace accrual::cuda

// Row-major products on cuBLAS, which is column-major.
#pragma once

#include "kernels/cuda/context.h"
#include "kernels/layer.h"
#include "kernels/matrix.h"

namespace accrual::cuda {

// Under kBf16, `a` and `b` hold bfloat16. `c` is always float32.
absl::Status Multiply(const Context& context, const MatrixProduct& product, Precision precision,
                      const void* a, const void* b, float* c);

absl::Status MultiplySelf(const Context& context, const SelfProduct& product, const float* a,
                          float* c);

}  // namespace accrual::cuda

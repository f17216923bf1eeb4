// Products of dense row-major matrices.
#pragma once

#include <cstdint>

namespace accrual {

// c = alpha * op(a) * op(b) + beta * c, where op(a) is m by k and op(b) is k by n. With a beta of
// 0, c is not read.
struct MatrixProduct {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
  float beta = 0;
};

// c = alpha * op(a) * transpose(op(a)), where op(a) is n by k.
struct SelfProduct {
  int64_t n = 1;
  int64_t k = 1;
  bool transpose_a = false;
  float alpha = 1;
};

}  // namespace accrual

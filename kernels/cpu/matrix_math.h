// Matrix products that give the same bits on every processor, which a BLAS does not promise and
// the server needs. Each element is a chain of fused multiply-adds in the order of k.
#pragma once

#include "kernels/matrix.h"

namespace accrual {

void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b, float* c);
void MultiplyBySelf(const SelfProduct& product, const float* a, float* c);

}  // namespace accrual

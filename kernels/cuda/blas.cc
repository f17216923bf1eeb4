#include "kernels/cuda/blas.h"

#include "kernels/cuda/kernels.h"

namespace accrual::cuda {
namespace {

cublasOperation_t Operation(bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; }

}  // namespace

// A row-major matrix reads as its transpose in column-major order. So cuBLAS computes the
// transpose of c, from b first and then a, and each leading dimension is a stored row's length.
absl::Status Multiply(const Context& context, const MatrixProduct& product, Precision precision,
                      const void* a, const void* b, float* c) {
  const auto m = static_cast<int>(product.m);
  const auto n = static_cast<int>(product.n);
  const auto k = static_cast<int>(product.k);
  const int a_row = product.transpose_a ? m : k;
  const int b_row = product.transpose_b ? k : n;
  const cudaDataType type = precision == Precision::kBf16 ? CUDA_R_16BF : CUDA_R_32F;
  const cublasComputeType_t compute =
      precision == Precision::kTf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  return CUDA_RUN(context, cublasGemmEx(context.cublas(), Operation(product.transpose_b),
                                        Operation(product.transpose_a), n, m, k, &product.alpha, b,
                                        type, b_row, a, type, a_row, &product.beta, c, CUDA_R_32F,
                                        n, compute, CUBLAS_GEMM_DEFAULT));
}

// syrk fills one triangle, and the column-major lower one is the row-major upper one.
absl::Status MultiplySelf(const Context& context, const SelfProduct& product, const float* a,
                          float* c) {
  const auto n = static_cast<int>(product.n);
  const auto k = static_cast<int>(product.k);
  const float beta = 0;
  RETURN_IF_ERROR(CUDA_RUN(
      context,
      cublasSsyrk(context.cublas(), CUBLAS_FILL_MODE_LOWER, Operation(!product.transpose_a), n, k,
                  &product.alpha, a, product.transpose_a ? n : k, &beta, c, n)));
  return CUDA_RUN(context, LaunchMirror(context.compute(), c, n));
}

}  // namespace accrual::cuda

#include "kernels/cuda/errors.h"

#include <absl/strings/str_cat.h>
#include <spdlog/spdlog.h>

#include <array>

namespace accrual::cuda {
namespace {

absl::Status Failure(std::string_view call, std::string_view reason, bool out_of_memory = false) {
  return {out_of_memory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat(call.substr(0, call.find('(')), " failed: ", reason)};
}

}  // namespace

absl::Status ToStatus(cudaError_t error, std::string_view call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Clears the error, or a library that checks for the last one would blame its own kernel.
  static_cast<void>(cudaGetLastError());
  return Failure(call, cudaGetErrorString(error), error == cudaErrorMemoryAllocation);
}

absl::Status ToStatus(cublasStatus_t error, std::string_view call) {
  return error == CUBLAS_STATUS_SUCCESS ? absl::OkStatus()
                                        : Failure(call, cublasGetStatusString(error));
}

absl::Status ToStatus(cudnnStatus_t error, std::string_view call) {
  if (error == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  return Failure(call, absl::StrCat(cudnnGetErrorString(error), " ", detail.data()));
}

absl::Status ToStatus(ncclResult_t error, std::string_view call) {
  return error == ncclSuccess ? absl::OkStatus() : Failure(call, ncclGetErrorString(error));
}

void WarnIfFailed(const absl::Status& status) {
  if (!status.ok()) spdlog::warn("{}", status.message());
}

}  // namespace accrual::cuda

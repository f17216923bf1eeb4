#include "kernels/cuda/context.h"

#include "kernels/cuda/kernels.h"

namespace accrual::cuda {

absl::StatusOr<std::unique_ptr<Context>> Context::Create(int index, bool sync_kernels) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(index));
  std::unique_ptr<Context> context(new Context(index, sync_kernels));
  RETURN_IF_ERROR(context->Initialize());
  return context;
}

absl::Status Context::Initialize() {
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties_, index_));
  if (properties_.major * 10 + properties_.minor < 75) {
    return absl::FailedPreconditionError(absl::StrCat(properties_.name, " is older than sm_75"));
  }
  // Non-blocking streams do not wait for the legacy stream, which also cannot be captured.
  for (Stream* stream : {&compute_, &uploads_, &downloads_}) {
    RETURN_IF_CUDA_ERROR(cudaStreamCreateWithFlags(Into(*stream), cudaStreamNonBlocking));
  }
  RETURN_IF_CUDA_ERROR(cudaEventCreateWithFlags(Into(event_), cudaEventDisableTiming));
  RETURN_IF_CUDA_ERROR(cudaMalloc(Into(norm_scratch_), kNormScratch * sizeof(double)));

  // With a workspace of its own, cuBLAS repeats its bits and allocates nothing in a graph.
  const size_t workspace_bytes = size_t{properties_.major >= 9 ? 32U : 4U} << 20;
  RETURN_IF_CUDA_ERROR(cudaMalloc(Into(cublas_workspace_), workspace_bytes));
  RETURN_IF_CUDA_ERROR(cublasCreate(Into(cublas_)));
  RETURN_IF_CUDA_ERROR(cublasSetStream(cublas(), compute()));  // First: it drops the workspace.
  RETURN_IF_CUDA_ERROR(cublasSetWorkspace(cublas(), cublas_workspace_.get(), workspace_bytes));
  RETURN_IF_CUDA_ERROR(cudnnCreate(Into(cudnn_)));
  return CUDA_STATUS(cudnnSetStream(cudnn(), compute()));
}

Context::~Context() {
  WarnIfFailed(CUDA_STATUS(cudaSetDevice(index_)));
  WarnIfFailed(FinishAll());
}

absl::Status Context::Launched(const absl::Status& launch, std::string_view call) const {
  if (!launch.ok() || !sync_kernels_) return launch;
  return ToStatus(cudaStreamSynchronize(compute()), call);
}

// A wait takes the event as it is now, so one event serves every pair.
absl::Status Context::Order(cudaStream_t earlier, cudaStream_t later) const {
  RETURN_IF_CUDA_ERROR(cudaEventRecord(event_.get(), earlier));
  return CUDA_STATUS(cudaStreamWaitEvent(later, event_.get(), 0));
}

absl::Status Context::Finish(cudaStream_t stream) const {
  absl::Status status = CUDA_STATUS(cudaStreamSynchronize(stream));
  if (status.ok() || sync_kernels_) return status;
  return absl::InternalError(absl::StrCat(status.message(), "; --sync-kernels names the kernel"));
}

absl::Status Context::FinishAll() const {
  for (cudaStream_t stream : {uploads(), compute(), downloads()}) {
    if (stream != nullptr) RETURN_IF_ERROR(Finish(stream));
  }
  return absl::OkStatus();
}

}  // namespace accrual::cuda

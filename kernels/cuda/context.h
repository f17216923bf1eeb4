#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "kernels/cuda/errors.h"

// Launches work on the context's compute stream.
#define CUDA_RUN(context, call) (context).Launched(CUDA_STATUS(call), #call)

namespace accrual::cuda {

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Allocation = Owned<void*, cudaFree>;

// The streams and library handles of one lane on one GPU. Kernels run on one stream, and copies in
// each direction on their own.
class Context {
 public:
  // Leaves the calling thread on that GPU.
  static absl::StatusOr<std::unique_ptr<Context>> Create(int index, bool sync_kernels);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  int index() const { return index_; }
  const cudaDeviceProp& properties() const { return properties_; }
  bool sync_kernels() const { return sync_kernels_; }

  cudaStream_t compute() const { return compute_.get(); }
  cudaStream_t uploads() const { return uploads_.get(); }
  cudaStream_t downloads() const { return downloads_.get(); }
  cublasHandle_t cublas() const { return cublas_.get(); }
  cudnnHandle_t cudnn() const { return cudnn_.get(); }
  double* norm_scratch() const { return static_cast<double*>(norm_scratch_.get()); }

  // Returns `launch`. Under --sync-kernels it also waits for the kernel, and names it if it fails.
  absl::Status Launched(const absl::Status& launch, std::string_view call) const;
  // Makes `later` wait for all that is on `earlier` now.
  absl::Status Order(cudaStream_t earlier, cudaStream_t later) const;
  absl::Status Finish(cudaStream_t stream) const;
  absl::Status FinishAll() const;

 private:
  Context(int index, bool sync_kernels) : index_(index), sync_kernels_(sync_kernels) {}
  absl::Status Initialize();

  const int index_;
  const bool sync_kernels_;
  cudaDeviceProp properties_{};
  Stream compute_;
  Stream uploads_;
  Stream downloads_;
  Event event_;
  Allocation cublas_workspace_;
  Allocation norm_scratch_;
  // Last, so that they go before the stream and the memory that they use.
  Owned<cublasHandle_t, cublasDestroy> cublas_;
  Owned<cudnnHandle_t, cudnnDestroy> cudnn_;
};

}  // namespace accrual::cuda

#include "kernels/cuda/graph_recording.h"

#include <spdlog/spdlog.h>

namespace accrual::cuda {

absl::Status GraphRecording::Run(absl::FunctionRef<absl::Status()> operations) {
  // Not at the first run, where the libraries load kernels and allocate, which a capture forbids.
  if (++runs_ == 2) {
    if (const absl::Status status = Capture(operations); !status.ok()) {
      spdlog::warn("a step runs without a CUDA graph: {}", status.message());
    }
  }
  if (!graph_) return operations();
  return CUDA_STATUS(cudaGraphLaunch(graph_.get(), context_.compute()));
}

absl::Status GraphRecording::Capture(absl::FunctionRef<absl::Status()> operations) {
  // Thread-local, so that other lanes may allocate meanwhile.
  RETURN_IF_CUDA_ERROR(
      cudaStreamBeginCapture(context_.compute(), cudaStreamCaptureModeThreadLocal));
  absl::Status status = operations();
  // Also after a failure, or the stream would stay in capture.
  Owned<cudaGraph_t, cudaGraphDestroy> captured;
  status.Update(CUDA_STATUS(cudaStreamEndCapture(context_.compute(), Into(captured))));
  RETURN_IF_ERROR(status);
  return CUDA_STATUS(cudaGraphInstantiate(Into(graph_), captured.get(), 0));
}

}  // namespace accrual::cuda

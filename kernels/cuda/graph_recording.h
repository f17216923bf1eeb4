#pragma once

#include "kernels/cuda/context.h"
#include "kernels/device.h"

namespace accrual::cuda {

// Replays operations as a CUDA graph, which costs one launch instead of dozens.
class GraphRecording : public Recording {
 public:
  explicit GraphRecording(const Context& context) : context_(context) {}

  absl::Status Run(absl::FunctionRef<absl::Status()> operations) override;

 private:
  absl::Status Capture(absl::FunctionRef<absl::Status()> operations);

  const Context& context_;
  int64_t runs_ = 0;
  // Destroying one that is still running is safe: CUDA frees it afterwards.
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace accrual::cuda

#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "kernels/gathering.h"
#include "kernels/layer.h"
#include "kernels/loss.h"
#include "kernels/matrix.h"
#include "kernels/memory.h"
#include "kernels/optimizer_step.h"
#include "kernels/step_data.h"

namespace accrual {

// A series of operations that is repeated with the same arguments, on the same memory.
class Recording {
 public:
  virtual ~Recording() = default;

  // Calls `operations`, or replays what an earlier call did. They must not allocate or copy.
  virtual absl::Status Run(absl::FunctionRef<absl::Status()> operations) = 0;
};

// A processor that trains. All pointers are to its memory. Operations take effect in the order
// of the calls, possibly later, and are deterministic. Use a device from one thread at a time.
class Device : public Memory {
 public:
  // All that decides the bits of the results.
  virtual std::string Describe() const = 0;

  // Must come first on each thread that uses the device.
  virtual absl::Status BindThread() = 0;

  // Whether images of this shape are stored in PyTorch's order, so that flattening is free.
  virtual bool IsPlain(const Dims& dims) const = 0;
  // The floats that one example takes in the device's layout, padding included.
  virtual int64_t StoredCount(const Dims& dims) const = 0;

  // Whether to plan this convolution and the max pooling after it as one layer.
  virtual bool FusesPooling(const LayerSpec& conv, const LayerSpec& pool) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Layer>> Plan(const LayerSpec& spec) = 0;

  // Null if the device gains nothing from replaying.
  virtual std::unique_ptr<Recording> NewRecording() = 0;

  virtual absl::Status Gather(const Gathering& gathering, float* batch) = 0;

  // Adds the batch to `totals`. `gradients` may be null.
  virtual absl::Status Loss(const LossSpec& spec, const float* outputs, const float* targets,
                            float* gradients, PassTotals* totals) = 0;

  virtual absl::Status Store(const StepArguments& value, StepArguments* destination) = 0;
  virtual absl::Status Fill(float value, float* values, size_t count) = 0;
  // result = a + b_scale * b, with the server's bits. `result` may be `a`.
  virtual absl::Status Add(const float* a, float b_scale, const float* b, float* result,
                           size_t count) = 0;
  // result = scale * values. Unless `totals` is null, flags a result that is not finite.
  virtual absl::Status Scale(float scale, const float* values, float* result, size_t count,
                             PassTotals* totals) = 0;
  virtual absl::Status ScaleByNorm(const NormRule& rule, float* values, size_t count) = 0;
  virtual absl::Status Update(const OptimizerStep* step, const UpdateOperands& operands) = 0;

  // In float32. The result may not overlap an input.
  virtual absl::Status Multiply(const MatrixProduct& product, const float* a, const float* b,
                                float* c) = 0;
  // Exactly symmetric, for half the work.
  virtual absl::Status MultiplySelf(const SelfProduct& product, const float* a, float* c) = 0;
};

}  // namespace accrual

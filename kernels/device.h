#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "kernels/layer.h"
#include "kernels/loss.h"
#include "kernels/memory.h"
#include "kernels/optimizer_step.h"

namespace accrual {

// What changes from one minibatch to the next. It lives in device memory, so that every steady
// step makes the very same calls.
struct StepArguments {
  uint64_t seed = 0;
  OptimizerStep optimizer;
};

// Where the results of a pass gather, in device memory.
struct PassTotals {
  LossTotals loss;
  uint64_t non_finite = 0;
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

  // Adds the batch to `totals`. `gradients` may be null.
  virtual absl::Status Loss(const LossSpec& spec, const float* outputs, const float* targets,
                            float* gradients, PassTotals* totals) = 0;

  virtual absl::Status Store(const StepArguments& value, StepArguments* destination) = 0;
  virtual absl::Status Fill(float value, float* values, size_t count) = 0;
  // result = a + b_scale * b, with b_scale 1 or -1. `result` may be `a`.
  virtual absl::Status Add(const float* a, float b_scale, const float* b, float* result,
                           size_t count) = 0;
  // result = scale * values. Unless `totals` is null, flags a result that is not finite.
  virtual absl::Status Scale(float scale, const float* values, float* result, size_t count,
                             PassTotals* totals) = 0;
  // Scales `values` down to an L2 norm of at most `max_norm`.
  virtual absl::Status Clip(double max_norm, float* values, size_t count) = 0;
  virtual absl::Status Update(const OptimizerStep* step, const UpdateOperands& operands) = 0;
};

}  // namespace accrual

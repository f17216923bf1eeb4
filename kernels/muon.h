// Muon steps a matrix along its momentum, made nearly orthogonal by Newton-Schulz iterations.
// It is written once, in a device's operations, and computes in float32.
#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "kernels/device.h"
#include "kernels/optimizer.h"

namespace accrual {

// In floats; 0 if there is no matrix among the segments.
size_t MuonWorkspace(const std::vector<Segment>& segments);

// The elementwise update that is left to do for a segment.
struct SegmentUpdate {
  const OptimizerStep* step;
  UpdateOperands operands;
};

// For a matrix, advances its momentum and leaves its direction in `workspace`. Any other segment
// needs no preparing. `step` is in device memory, and `model` spans the whole flat buffer.
absl::StatusOr<SegmentUpdate> PrepareUpdate(Device& device, const v1::Optimizer& settings,
                                            const Segment& segment, const ModelStep* step,
                                            const UpdateOperands& model, float* workspace);

}  // namespace accrual

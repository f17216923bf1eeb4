// From a job's optimizer settings to what the update kernels take.
#pragma once

#include <optional>
#include <vector>

#include "kernels/optimizer_step.h"
#include "proto/graph.pb.h"
#include "proto/job.pb.h"

namespace accrual {

// Step number `step`, counted from 1, at `lr_factor` times the rate.
ModelStep MakeStep(const v1::Optimizer& settings, int64_t step, double lr_factor);

// The value that a kind of state starts from; empty if the optimizer does not keep it.
std::optional<float> InitialState(const v1::Optimizer& settings, StateKind kind);

// A stretch of the flat buffer that one kernel call updates.
struct Segment {
  // Only kTrained ones see the optimizer, or count towards the gradient's norm.
  enum class Role : uint8_t { kTrained, kFrozen, kMean, kVariance, kWords };

  size_t begin = 0;
  size_t end = 0;
  bool decay = true;
  // Above 0 if it is one matrix, which Muon updates.
  int64_t rows = 0;
  int64_t columns = 0;
  Role role = Role::kTrained;
  int group = 0;  // See Parameter.
};

// Covers the whole flat buffer in as few segments as possible. A matrix's includes the gap after
// it.
std::vector<Segment> MakeSegments(const v1::Optimizer& settings, const v1::Graph& graph);

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/floats.h"
#include "common/sum_tree.h"
#include "kernels/device.h"
#include "kernels/optimizer.h"
#include "proto/graph.pb.h"
#include "server/plan.h"

namespace accrual {

// The sum of the shares of the slots [first, first + count) in a round.
struct Contribution {
  int64_t round = 0;
  int first = 0;
  int count = 1;
  int64_t version = 0;  // Of the weights that it was computed from.
  Floats values;        // The accrual may overwrite them.
};

// Weights that never change again.
struct Snapshot {
  int64_t version = 0;
  Floats weights;
};

// How many updates came between the weights that a contribution saw and its own.
struct Staleness {
  int64_t sum = 0;
  int64_t max = 0;
};

// The model and its optimizer: turns contributions into new versions by the job's update rule.
// A plain state machine. The scheduler sees to it that each contribution comes once.
class Accrual {
 public:
  Accrual(const Plan& plan, const v1::Graph& graph, Floats weights);

  // Fails, and keeps the current version, if an update gives weights that are not finite.
  absl::Status Add(Contribution contribution);

  const Snapshot& current() const { return current_; }
  int64_t examples() const { return examples_; }  // That the current version was trained on.
  double lr() const { return lr_; }               // Of the latest update.
  const Staleness& staleness() const { return staleness_; }

 private:
  absl::Status AddToRound(Contribution contribution);
  absl::Status AddInSlotOrder(Contribution contribution);
  absl::Status Update(const Contribution& contribution);
  absl::Status Apply(const ModelStep& step, const UpdateOperands& operands);
  float* State(StateKind kind, int slot);

  const Plan& plan_;
  const v1::Optimizer& optimizer_;
  const bool corrects_staleness_;
  const std::vector<Segment> segments_;
  const std::unique_ptr<Device> cpu_;
  const Floats muon_workspace_;
  FloatPool snapshots_;
  Snapshot current_;
  // One buffer of a kind, or one for each slot.
  std::array<std::vector<Floats>, kStateKinds> state_;
  std::optional<SumTree<Floats>> round_sum_;
  std::map<int, Contribution> waiting_;  // Without accrual: the round so far, by slot.
  int64_t examples_ = 0;
  double lr_ = 0;
  Staleness staleness_;
};

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/float_pool.h"
#include "common/floats.h"
#include "common/sum_tree.h"
#include "common/thread_pool.h"
#include "kernels/device.h"
#include "kernels/optimizer.h"
#include "proto/shard.pb.h"
#include "server/plan.h"

namespace accrual {

// A shard's part of the sum of the shares of the slots [first, first + count) in a round.
struct Contribution {
  static Contribution Of(const v1::Order::Settle& settle, Floats values);

  int64_t round = 0;
  int first = 0;
  int count = 1;
  int64_t version = 0;  // Of the weights that it was computed from.
  Floats values;        // The accrual may overwrite them.
  // The parameters that none of these slots used, by index. As in PyTorch, an update passes over
  // them.
  std::set<int> unused = {};
  // The frozen parameters that any of them wrote to, which then move as running statistics do.
  std::set<int> written = {};
  // By slot: the terms that its loss is a mean of. Empty if those are its rows.
  std::vector<double> weights = {};
  // The last steps up the sum tree, which are still to be added to `values`, in turn.
  std::vector<Floats> addends = {};
};

// A shard's weights, which never change again.
struct Snapshot {
  int64_t version = 0;
  Floats weights;
};

// The number of buffers in which the job's optimizer keeps its state.
int StateBuffers(const Plan& plan);

// A shard of the model and its optimizer: turns contributions into new versions by the job's update
// rule. A plain state machine. Each contribution must come once, and in one order on all shards.
class Accrual {
 public:
  // `buffers` are the weights, and then either all of the optimizer's state or none.
  Accrual(const Plan& plan, const v1::Graph& graph, const v1::Shard& shard, v1::Position position,
          std::vector<Floats> buffers);

  // Requires that no update is due, and may make some.
  void Add(Contribution contribution);

  bool update_due() const { return !due_.empty(); }
  // Whether an update needs the norm of its gradient over all shards.
  bool clips() const { return optimizer_.has_clip_norm(); }
  // The due gradient's sum of squares in each block. The norm adds them in order, shard by shard.
  std::vector<double> Squares();
  // Runs the next due update. Fails, and keeps the version, if the weights would not be finite.
  absl::Status Update(double norm);

  // Whether the weights include all that was added.
  bool settled() const { return !round_ && waiting_.empty() && due_.empty(); }
  Snapshot current() const { return {position_.version(), weights_}; }
  // A pinned version is served in place of the current one, as for a validation.
  void Pin(bool pin) { pinned_ = pin ? std::optional(current()) : std::nullopt; }
  bool pinned() const { return pinned_.has_value(); }
  Snapshot served() const { return pinned_.value_or(current()); }
  const v1::Position& position() const { return position_; }
  // What the constructor takes to go on from position(). Requires that no update is due.
  std::vector<Floats> CopyBuffers() const;

 private:
  // Running statistics go round the optimizer: a round moves them to the mean of the slots' own.
  struct Averaging {
    float rate;
    float part;  // The contribution's, of its round.

    // Returns whether the result is finite.
    bool Apply(Segment::Role role, const UpdateOperands& block) const;
  };

  // The model, cut wherever an update treats neighbours differently.
  struct Parts {
    std::set<int> unused;  // These count as frozen.
    std::set<int> written;
    size_t behind = 0;  // How many tensors have pieces of their own, for their skipped updates.
    std::vector<Segment> segments;
    std::vector<Segment> pieces;  // The same, in whole blocks for a thread to take.
  };

  // Of the round that is being added up.
  struct Round {
    SumTree<Floats> sum;
    std::set<int> unused;
    std::set<int> written;
    std::vector<double> weights;
  };
  // From the number of updates that a tensor has skipped, its step.
  using Steps = std::map<int64_t, ModelStep>;

  void AddToRound(Contribution contribution);
  void AddInSlotOrder(Contribution contribution);
  ModelStep StepFor(const Contribution& contribution, int64_t examples, double factor, double norm,
                    int64_t skipped) const;
  int64_t SkippedAt(size_t element) const;
  void AddUp(Contribution& contribution);
  Averaging AveragingFor(const Contribution& contribution, int64_t examples) const;
  static Parts WholeOf(const std::vector<Segment>& segments);
  Parts Cut(const std::set<int>& unused, const std::set<int>& written) const;
  absl::Status Apply(const Steps& steps, const Averaging& averaging, const UpdateOperands& operands,
                     const Contribution& contribution);
  float* State(StateKind kind, int slot);

  const Plan& plan_;
  const v1::Optimizer& optimizer_;
  const v1::Graph graph_;
  const v1::Shard shard_;
  const Parts whole_;  // Its blocks are those of the norm.
  Parts latest_;       // Of the latest update.
  ThreadPool threads_;
  const std::unique_ptr<Device> cpu_;
  const Floats muon_workspace_;
  FloatPool snapshots_;
  v1::Position position_;
  Floats weights_;
  std::optional<Snapshot> pinned_;
  // One buffer of a kind, or one for each slot.
  std::array<std::vector<Floats>, kStateKinds> state_;
  std::optional<Round> round_;
  std::map<int, Contribution> waiting_;  // Without accrual: the round so far, by slot.
  std::deque<Contribution> due_;
};

}  // namespace accrual

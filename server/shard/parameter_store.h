#pragma once

#include <absl/status/status.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/base/thread_pool.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/host_buffer.h"
#include "kernels/cpu/row_math.h"
#include "kernels/device.h"
#include "kernels/optimizer.h"
#include "proto/shard.pb.h"
#include "server/shard/aggregator.h"

namespace accrual {

// A shard's weights, which never change again.
struct Snapshot {
  int64_t version = 0;
  HostBuffer weights;
};

// The number of buffers in which the job's optimizer keeps its state, and then its `ema`.
int StateBuffers(const Plan& plan);

// How many threads are of use to a shard of this size.
int ThreadsFor(const v1::Shard& shard);

// A shard's weights and optimizer state. Each update makes a new version.
class ParameterStore {
 public:
  // `buffers` are the weights, and then either all of the optimizer's state or none. `plan` and
  // `threads` must outlive the store.
  ParameterStore(const Plan& plan, const v1::Graph& graph, const v1::Shard& shard,
                 v1::Position position, std::vector<HostBuffer> buffers, ThreadPool& threads);

  // Whether an update needs the norm of its gradient over all shards.
  bool clips() const { return optimizer_.has_clip_norm(); }
  // The gradient's sum of squares in each block. The norm adds them in order, shard by shard.
  std::vector<double> Squares(const Contribution& gradient);
  // The steps of the tables, by index, in the update that is to follow.
  std::vector<RowStep> RowSteps(const Contribution& contribution, double norm) const;
  // Fails, and keeps the version, if the weights would not be finite.
  absl::Status Update(const Contribution& contribution, double norm);

  Snapshot current() const { return {position_.version(), weights_}; }
  // A pinned version is served in place of the current one, as for a validation.
  void Pin(bool pin) { pinned_ = pin ? std::optional(current()) : std::nullopt; }
  Snapshot served() const { return pinned_.value_or(current()); }
  const v1::Position& position() const { return position_; }
  // What the constructor takes to go on from position().
  std::vector<HostBuffer> CopyBuffers() const;
  // The same, until the next update changes them.
  std::vector<HostBuffer> Buffers() const;

 private:
  // Running statistics bypass the optimizer: a round moves them to the mean of the slots' own.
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

  // From a tensor's group and the number of updates that it has skipped, its step.
  using Steps = std::map<std::pair<int, int64_t>, ModelStep>;

  double ScheduleFactor(int64_t examples) const;
  double PartOfRound(const Contribution& contribution, int64_t examples) const;
  float GradientScale(const Contribution& contribution, int64_t examples, double norm) const;
  ModelStep StepFor(const Contribution& contribution, int64_t examples, double factor, double norm,
                    int group, int64_t skipped) const;
  absl::Status AdaptLossScale(bool overflow);
  void Advance(const Contribution& contribution, int64_t examples);
  void Average(Segment::Role role, const float* weights, size_t begin, size_t count);
  int64_t SkippedAt(size_t element) const;
  Averaging AveragingFor(const Contribution& contribution, int64_t examples) const;
  static Parts WholeOf(const std::vector<Segment>& segments);
  Parts Cut(const std::set<int>& unused, const std::set<int>& written) const;
  absl::Status Apply(const Steps& steps, const Averaging& averaging, const UpdateOperands& operands,
                     const Contribution& contribution);
  float* State(StateKind kind, int slot);

  const Plan& plan_;
  const v1::Optimizer& optimizer_;
  const std::vector<v1::Optimizer> groups_;
  const v1::Graph graph_;
  const v1::Shard shard_;
  const Parts whole_;  // Its blocks are those of the norm.
  Parts latest_;       // Of the latest update.
  ThreadPool& threads_;
  const std::unique_ptr<Device> cpu_;
  const HostBuffer muon_workspace_;
  BufferPool snapshots_;
  v1::Position position_;
  HostBuffer weights_;
  std::optional<Snapshot> pinned_;
  // One buffer of a kind, or one for each slot.
  std::array<std::vector<HostBuffer>, kStateKinds> state_;
  HostBuffer ema_;
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "kernels/image_target.h"
#include "model/gradient_plan.h"
#include "model/operation.h"
#include "proto/graph.pb.h"

namespace accrual {

// A graph's forward and backward pass on one device. Layers are planned the first time that a
// batch size is seen, and nothing is allocated after that.
class Network {
 public:
  // Overlaps a step with receiving weights and sending gradients. Weights are in the layers' order.
  struct Overlap {
    std::span<const size_t> cuts = {};  // Ascending offsets, between the buckets.
    // Is called before the weights up to `end` are read, for all buckets but the first. Empty if
    // all weights are there.
    std::function<absl::Status(size_t end)> await_weights = {};
    // The gradient is final from the cut `begin` on. May be empty.
    std::function<absl::Status(size_t begin)> on_gradient = {};
    Uses uses = {};  // What on_gradient pins, apart from the gradient.
  };

  // The buffers of one minibatch.
  struct Step {
    int64_t batch = 0;
    Buffer* features = nullptr;
    Buffer* targets = nullptr;
    Buffer* weights = nullptr;
    Buffer* totals = nullptr;  // A PassTotals.
    // Both null unless training.
    Buffer* arguments = nullptr;  // A StepArguments.
    Buffer* gradient = nullptr;
    const Overlap* overlap = nullptr;
    const SparseBatch* sparse = nullptr;  // In place of the features.
    bool packs = true;                    // The result of SwitchTo.
  };

  // With `sparse`, every step has sparse rows. The references must outlive the network.
  Network(const v1::Graph& graph, const v1::Job& job, int64_t max_batch, bool sparse,
          Device& device, BufferCache& cache);

  // Where a feeder may put the features as the device stores them, and then pass as the step's.
  std::optional<ImageTarget> image_target();

  // With an embedding layer, a step's features must be this, which holds that layer's output.
  Buffer& embedded() { return outputs_.front(); }
  // Its gradient, after Backward.
  Buffer& embedded_gradient() { return gradients_[gradient_plan_.steps.front().dy]; }

  // Must come before each step. Returns whether it has to pack the weights, since they are new.
  bool SwitchTo(const Buffer& weights);

  absl::Status Forward(const Step& step);
  absl::Status Loss(const Step& step);
  absl::Status Backward(const Step& step);

  // Adds the network's own buffers that a training step uses.
  absl::Status AddOwnUses(const Step& step, std::vector<Use>& uses);
  // The most device memory that one operation of a training step pins.
  absl::StatusOr<size_t> LargestOperation(const Step& step);

  // As the loss takes them; empty if all are 1.
  std::span<const float> class_weights() const { return host_class_weights_; }

  // Forward's result, in PyTorch's order.
  Buffer& output() { return outputs_.back(); }

 private:
  struct PlannedLayer {
    std::unique_ptr<Layer> layer;
    std::unique_ptr<Buffer> saved;
    std::unique_ptr<Layer> adder;  // Of its output's gradients, if they are several and not plain.
  };

  absl::StatusOr<const std::vector<PlannedLayer>*> Plan(int64_t batch);
  // Both are about the layers whose weights start in `range`.
  Uses PackUses(const Step& step, FlatRange range);
  absl::Status Pack(const Step& step, FlatRange range);
  bool Packs(size_t index, FlatRange range) const;
  Uses ForwardUses(const Step& step, size_t index, const PlannedLayer& planned);
  Uses LossUses(const Step& step);
  Uses BackwardUses(const Step& step, size_t index, const PlannedLayer& planned);
  Uses SumUses(const Step& step, const GradientPlan::Sum& sum);
  absl::Status BorrowConstants();
  absl::Status ClearGaps(Buffer& gradient);
  absl::Status Forward(const Step& step, size_t index, const PlannedLayer& planned);
  absl::Status Backward(const Step& step, size_t index, const PlannedLayer& planned);
  absl::Status AddUp(const Step& step, const GradientPlan::Sum& sum, const PlannedLayer& source);
  // As BufferCache::Pin, but gives up the deferred operation's buffers if there is no room.
  absl::StatusOr<Pins> PinBesideDeferred(const Uses& uses);
  absl::Status AwaitDeferred();

  // Null for none.
  Buffer* ValueOf(const Step& step, std::optional<int> value);
  Buffer* GradientIn(std::optional<int> buffer);
  // The bytes of a minibatch of a value, other than the features.
  size_t BytesOf(const Step& step, size_t value) const;
  Buffer* WorkspaceOf(const PlannedLayer& planned) const;
  Buffer* DeferredWorkspaceOf(const PlannedLayer& planned) const;
  // 1 if the feeder has done the first operation's work.
  size_t FirstOperation(const Step& step) const;

  Device& device_;
  BufferCache& cache_;
  const int64_t max_batch_;
  const v1::Training& training_;
  const LossSpec loss_;  // Without the batch and the class weights.
  const std::vector<Operation> operations_;
  const GradientPlan gradient_plan_;
  std::vector<FlatRange> gaps_;         // What no backward pass writes of the gradient.
  std::vector<size_t> weights_needed_;  // By the end of each operation.
  const std::vector<float> host_class_weights_;
  Buffer class_weights_;
  std::deque<Buffer> constants_;  // By operation; most are of no bytes.
  std::deque<Buffer> packed_;     // Likewise.
  uint64_t packed_version_ = 0;   // Of the weights that they hold.
  std::deque<Buffer> outputs_;
  std::deque<Buffer> gradients_;  // As in the plan.
  std::unique_ptr<Buffer> workspace_;
  std::unique_ptr<Buffer> deferred_workspace_;
  size_t full_batch_workspace_ = 0;
  size_t full_batch_deferred_workspace_ = 0;
  std::map<int64_t, std::vector<PlannedLayer>> plans_;  // By batch size.
  std::optional<Pins> deferred_;  // Of the operation whose weight gradient may be under way.
};

}  // namespace accrual

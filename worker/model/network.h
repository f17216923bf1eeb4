#pragma once

#include <absl/status/statusor.h>

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "proto/graph.pb.h"
#include "worker/model/lowering.h"

namespace accrual {

// A graph's forward and backward pass on one device. Layers are planned the first time that a
// batch size is seen, and nothing is allocated after that.
class Network {
 public:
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
  };

  Network(const v1::Graph& graph, const v1::Job& job, int64_t max_batch, Device& device,
          BufferCache& cache);

  absl::Status Forward(const Step& step);
  absl::Status Loss(const Step& step);
  absl::Status Backward(const Step& step);

  // Adds the network's own buffers that a training step uses, as scratch.
  absl::Status AddScratch(int64_t batch, std::vector<Use>& uses);
  // The most device memory that one operation of a training step pins.
  absl::StatusOr<size_t> LargestOperation(const Step& step);

  // Forward's result, in PyTorch's order.
  Buffer& output() { return outputs_.back(); }

 private:
  struct PlannedLayer {
    std::unique_ptr<Layer> layer;
    std::unique_ptr<Buffer> saved;
  };

  absl::StatusOr<const std::vector<PlannedLayer>*> Plan(int64_t batch);
  Uses ForwardUses(const Step& step, size_t index, const PlannedLayer& planned);
  Uses LossUses(const Step& step);
  Uses BackwardUses(const Step& step, size_t index, const PlannedLayer& planned);
  absl::Status ClearGaps(Buffer& gradient);
  absl::Status Forward(const Step& step, size_t index, const PlannedLayer& planned);
  absl::Status Backward(const Step& step, size_t index, const PlannedLayer& planned);

  size_t StoredBytes(const Dims& dims) const { return device_.StoredCount(dims) * sizeof(float); }
  Buffer* InputOf(const Step& step, size_t index);
  // Neighbours take turns with two buffers.
  Buffer& OutputGradientOf(size_t index) { return output_gradients_[index % 2]; }
  Buffer* WorkspaceOf(const PlannedLayer& planned) const;

  Device& device_;
  BufferCache& cache_;
  const int64_t max_batch_;
  const v1::Training& training_;
  const LossKind loss_;
  const std::vector<Operation> operations_;
  std::vector<std::pair<size_t, size_t>> gaps_;  // Between the parameters: offset and count.
  std::vector<size_t> output_bytes_;             // For one example.
  std::deque<Buffer> outputs_;
  std::deque<Buffer> output_gradients_;
  std::unique_ptr<Buffer> workspace_;
  std::map<int64_t, std::vector<PlannedLayer>> plans_;  // By batch size.
};

}  // namespace accrual

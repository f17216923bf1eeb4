#include "worker/lanes.h"

#include <algorithm>
#include <mutex>

#include "common/status.h"
#include "common/sum_tree.h"
#include "kernels/cpu/vector_math.h"
#include "worker/replica.h"

namespace accrual {

// Gathers the assignments of one lease. Thread-safe.
class Lanes::Tally {
 public:
  // The lease is a node of the server's tree, so a tree over its own slots has the same shape.
  explicit Tally(v1::Lease lease)
      : lease_(std::move(lease)),
        tree_(lease_.assignments_size()),
        totals_(lease_.assignments_size()) {}

  const v1::Lease& lease() const { return lease_; }

  // Returns the result with the last assignment.
  std::optional<LeaseResult> Add(int index, const PassTotals& totals, Floats leaf) {
    const std::lock_guard lock(mutex_);
    totals_[index] = totals;
    tree_.Add(index, 1, std::move(leaf), [](const Floats& left, const Floats& right) {
      AddFloats(left.data(), 1, right.data(), left.data(), left.size());
    });
    if (!tree_.complete()) return std::nullopt;

    LeaseResult result{{}, tree_.TakeSum()};
    v1::Trailer& trailer = result.trailer;
    trailer.set_lease(lease_.id());
    for (const PassTotals& part : totals_) {
      trailer.set_loss(trailer.loss() + part.loss.loss);
      trailer.set_correct(trailer.correct() + part.loss.correct);
      if (part.non_finite != 0) trailer.set_non_finite(true);
    }
    if (trailer.non_finite()) result.contribution = {};
    return result;
  }

 private:
  const v1::Lease lease_;
  std::mutex mutex_;
  SumTree<Floats> tree_;            // Guarded by mutex_.
  std::vector<PassTotals> totals_;  // Guarded by mutex_.
};

Lanes::Lanes(const Workload& workload, std::span<const std::unique_ptr<Device>> devices,
             const CacheOptions& cache_options, Callback callback)
    : workload_(workload),
      cache_options_(cache_options),
      callback_(std::move(callback)),
      leaves_(workload.graph.size(),
              [&device = *devices.front()](size_t size) { return device.AllocateHost(size); }) {
  for (const std::unique_ptr<Device>& device : devices) {
    threads_.emplace_back([this, &device](const std::stop_token& stop) {
      absl::Status status;
      try {
        status = Serve(*device, stop);
      } catch (const std::bad_alloc&) {
        status = absl::ResourceExhaustedError("out of memory; lower training.batch_size");
      }
      if (!status.ok() && !absl::IsCancelled(status)) callback_(status);
    });
  }
}

Lanes::~Lanes() {
  for (std::jthread& thread : threads_) thread.request_stop();
  tasks_.Close();
}

void Lanes::Submit(v1::Lease lease, const std::shared_future<Floats>& weights) {
  const auto tally = std::make_shared<Tally>(std::move(lease));
  for (int i = 0; i < tally->lease().assignments_size(); ++i) tasks_.Push({tally, i, weights});
}

absl::Status Lanes::Serve(Device& device, const std::stop_token& stop) {
  RETURN_IF_ERROR(device.BindThread());
  const JobData& data = workload_.data;
  const int64_t max_batch =
      std::min<int64_t>(workload_.job.training().batch_size(),
                        std::max(data.train.rows(), data.validation ? data.validation->rows() : 0));
  BufferCache cache(device, cache_options_);
  Replica replica(workload_.job, workload_.graph, data.train, max_batch, device, cache, stop);
  const size_t bytes = workload_.graph.size() * sizeof(float);

  // Before the buffers that borrow their memory.
  std::optional<Task> task;
  Floats host_leaf;
  Buffer weights(cache, bytes);
  Buffer leaf(cache, bytes);
  while ((task = tasks_.Pop())) {
    const bool train = task->tally->lease().kind() == v1::Lease::TRAIN;
    const v1::Assignment& assignment = task->tally->lease().assignments(task->index);
    RETURN_IF_ERROR(replica.Prepare(train ? data.train : *data.validation, assignment.rows()));
    if (!task->weights.get()) break;
    RETURN_IF_ERROR(weights.Borrow(task->weights.get().data(), bytes));

    PassTotals totals;
    if (train) {
      host_leaf = leaves_.Acquire();
      RETURN_IF_ERROR(leaf.Lend(host_leaf.data()));
      ASSIGN_OR_RETURN(totals, replica.Train(assignment, weights, leaf));
      RETURN_IF_ERROR(leaf.ReadOnHost().status());
      RETURN_IF_ERROR(leaf.Release());
    } else {
      ASSIGN_OR_RETURN(totals, replica.Validate(weights));
    }
    RETURN_IF_ERROR(weights.Release());
    std::optional<LeaseResult> result =
        task->tally->Add(task->index, totals, std::exchange(host_leaf, {}));
    task.reset();  // Frees these weights' memory for the ones that answer the push.
    if (result) callback_(*std::move(result));
  }
  return absl::OkStatus();
}

}  // namespace accrual

#include "worker/lanes.h"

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
        outcomes_(lease_.assignments_size()) {}

  const v1::Lease& lease() const { return lease_; }

  // Returns the result with the last assignment.
  std::optional<LeaseResult> Add(int index, const Outcome& outcome, Floats leaf) {
    const std::lock_guard lock(mutex_);
    outcomes_[index] = outcome;
    tree_.Add(index, 1, std::move(leaf), [](const Floats& left, const Floats& right) {
      AddFloats(left.data(), 1, right.data(), left.data(), left.size());
    });
    if (!tree_.complete()) return std::nullopt;
    return MakeResult(lease_, outcomes_, tree_.TakeSum());
  }

 private:
  const v1::Lease lease_;
  std::mutex mutex_;
  SumTree<Floats> tree_;           // Guarded by mutex_.
  std::vector<Outcome> outcomes_;  // Guarded by mutex_.
};

Lanes::Lanes(const Workload& workload, const Hardware& hardware, int count, Callback callback)
    : workload_(workload), cache_options_(hardware.cache), callback_(std::move(callback)) {
  for (int lane = 0; lane < count; ++lane) {
    Device& device = *hardware.devices[lane];
    FloatPool& leaves = leaves_.emplace_back(
        workload.graph.size(), [&device](size_t size) { return device.AllocateHost(size); });
    threads_.emplace_back([this, &device, &leaves](const std::stop_token& stop) {
      ServeAndReport([&] { return Serve(device, leaves, stop); }, callback_);
    });
  }
}

Lanes::~Lanes() {
  for (std::jthread& thread : threads_) thread.request_stop();
  tasks_.Close();
}

void Lanes::Submit(std::vector<v1::Lease> leases, const std::shared_future<Floats>& weights) {
  for (v1::Lease& lease : leases) {
    const auto tally = std::make_shared<Tally>(std::move(lease));
    for (int i = 0; i < tally->lease().assignments_size(); ++i) tasks_.Push({tally, i, weights});
  }
}

absl::Status Lanes::Serve(Device& device, FloatPool& leaves, const std::stop_token& stop) {
  RETURN_IF_ERROR(device.BindThread());
  BufferCache cache(device, cache_options_);
  Replica replica(workload_.job, workload_.graph, workload_.datasets(), device, cache, stop);
  const size_t bytes = workload_.graph.size() * sizeof(float);

  // Before the buffers that borrow their memory.
  std::optional<Task> task;
  Floats host_leaf;
  Buffer weights(cache, bytes);
  Buffer leaf(cache, bytes);
  while ((task = tasks_.Pop())) {
    const v1::Lease& lease = task->tally->lease();
    const v1::Assignment& assignment = lease.assignments(task->index);
    RETURN_IF_ERROR(replica.Prepare(workload_.DataFor(lease), assignment.rows()));
    if (!task->weights.get()) break;
    RETURN_IF_ERROR(weights.Borrow(task->weights.get().data(), bytes));

    PassTotals totals;
    if (lease.kind() == v1::Lease::TRAIN) {
      host_leaf = leaves.Acquire();
      RETURN_IF_ERROR(leaf.Lend(host_leaf.data()));
      ASSIGN_OR_RETURN(totals, replica.Train(assignment, weights, leaf));
      RETURN_IF_ERROR(leaf.ReadOnHost().status());
      RETURN_IF_ERROR(leaf.Release());
    } else {
      ASSIGN_OR_RETURN(totals, replica.Validate(weights));
    }
    RETURN_IF_ERROR(weights.Release());
    std::optional<LeaseResult> result =
        task->tally->Add(task->index, {totals, cache.TakeStats()}, std::exchange(host_leaf, {}));
    task.reset();  // Frees these weights' memory for the ones that answer the push.
    if (result) callback_(*std::move(result));
  }
  return absl::OkStatus();
}

}  // namespace accrual

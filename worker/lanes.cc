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

  const Stopwatch& since_lease() const { return since_lease_; }

  // For a lane that has run all other assignments itself.
  std::vector<Floats> SiblingsOfLast() {
    const std::lock_guard lock(mutex_);
    return tree_.SiblingsOfLast();
  }

  // Returns the result with the last assignment. With `summed`, its leaf holds the whole sum.
  std::optional<LeaseResult> Add(int index, const Outcome& outcome, Floats leaf, bool summed) {
    const std::lock_guard lock(mutex_);
    outcomes_[index] = outcome;
    if (summed) return MakeResult(lease_, outcomes_, std::move(leaf));
    tree_.Add(index, 1, std::move(leaf), [&](const Floats& left, const Floats& right) {
      if (!AddFloats(left.data(), 1, right.data(), left.data(), left.size())) {
        outcomes_[index].totals.non_finite = 1;
      }
    });
    if (!tree_.complete()) return std::nullopt;
    return MakeResult(lease_, outcomes_, tree_.TakeSum());
  }

 private:
  const v1::Lease lease_;
  const Stopwatch since_lease_;
  std::mutex mutex_;
  SumTree<Floats> tree_;           // Guarded by mutex_.
  std::vector<Outcome> outcomes_;  // Guarded by mutex_.
};

// Starts an assignment on the first layers' weights. On a lease's last assignment, it can also add
// up and push the last layers while the backward pass goes on.
class Lanes::Overlap : public Network::Overlap {
 public:
  Overlap(ArrivingWeights& weights, AssignmentTimer& timer) : weights_(weights), timer_(timer) {}

  void PushAhead(const Floats& leaf, std::vector<Floats> siblings, const AheadCallback& on_ahead) {
    leaf_ = leaf;
    siblings_ = std::move(siblings);
    on_ahead_ = &on_ahead;
    summed_from_ = pushed_from_ = leaf.size();
  }

  absl::Status AwaitWeights(size_t end) override { return timer_.Await(weights_, end).status(); }

  absl::Status OnGradient(size_t begin) override {
    if (!sums()) return absl::OkStatus();
    float* sum = leaf_.data() + begin;
    const size_t count = std::exchange(summed_from_, begin) - begin;
    for (const Floats& sibling : siblings_)
      finite_ &= AddFloats(sum, 1, sibling.data() + begin, sum, count);
    // The first layer goes with the trailer.
    if (begin > 0 && pushed_from_ - begin >= kMinElementsAhead) {
      pushed_from_ = begin;
      (*on_ahead_)(leaf_, begin);
    }
    return absl::OkStatus();
  }

  bool sums() const { return on_ahead_ != nullptr; }
  bool finite() const { return finite_; }

 private:
  // Fewer are not worth a message of their own.
  static constexpr size_t kMinElementsAhead = size_t{1} << 16;

  ArrivingWeights& weights_;
  AssignmentTimer& timer_;
  Floats leaf_;
  std::vector<Floats> siblings_;
  const AheadCallback* on_ahead_ = nullptr;
  size_t summed_from_ = 0;
  size_t pushed_from_ = 0;
  bool finite_ = true;
};

// One lane's side of the work. It lives on that lane's thread.
class Lanes::Lane {
 public:
  Lane(Lanes& lanes, int index, Device& device, const std::stop_token& stop)
      : lanes_(lanes),
        index_(index),
        cache_(device, lanes.cache_options_),
        replica_(lanes.workload_.job, lanes.workload_.graph, lanes.workload_.datasets(), device,
                 cache_, stop, [&lanes] { lanes.NoteProgress(); }),
        weights_(cache_, lanes.workload_.graph.size() * sizeof(float)),
        leaf_(cache_, weights_.capacity()) {}

  absl::Status Serve() {
    while (std::optional<Task> task = lanes_.tasks_.Pop()) {
      ASSIGN_OR_RETURN(std::optional<LeaseResult> result, Run(*task));
      task.reset();  // Frees these weights' memory for the ones that answer the push.
      if (result) lanes_.callback_(*std::move(result));
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::optional<LeaseResult>> Run(const Task& task) {
    Tally& tally = *task.tally;
    const v1::Lease& lease = tally.lease();
    const v1::Assignment& assignment = lease.assignments(task.index);
    const bool train = lease.kind() == v1::Lease::TRAIN;
    // A device with a copy of its own takes and gives its buffers whole.
    const bool overlaps = train && cache_.single_copy();
    const StallWatch::Working working(lanes_.watch(), lease, task.weights.get());
    AssignmentTimer timer(index_, tally.since_lease());
    RETURN_IF_ERROR(replica_.Prepare(lanes_.workload_.DataFor(lease), SelectionOf(assignment)));
    ASSIGN_OR_RETURN(host_weights_,
                     timer.Await(*task.weights, overlaps ? 0 : ArrivingWeights::kAll));
    RETURN_IF_ERROR(weights_.Borrow(host_weights_.data(), weights_.capacity()));

    Overlap overlap(*task.weights, timer);
    PassTotals totals;
    std::vector<Ranked> ranked;
    if (train) {
      host_leaf_ = lanes_.leaves_[index_].Acquire();
      if (overlaps && lanes_.on_ahead_ && task.index == lease.assignments_size() - 1) {
        overlap.PushAhead(host_leaf_, tally.SiblingsOfLast(), lanes_.on_ahead_);
      }
      RETURN_IF_ERROR(leaf_.Lend(host_leaf_.data()));
      ASSIGN_OR_RETURN(totals,
                       replica_.Train(assignment, weights_, leaf_, overlaps ? &overlap : nullptr));
      if (!overlap.finite()) totals.non_finite = 1;
      RETURN_IF_ERROR(leaf_.ReadOnHost().status());
      RETURN_IF_ERROR(leaf_.Release());
    } else {
      ASSIGN_OR_RETURN(totals, replica_.Validate(weights_, &ranked));
    }
    RETURN_IF_ERROR(weights_.Release());
    host_weights_ = {};
    return tally.Add(task.index,
                     {totals, cache_.TakeStats(), timer.Stop(replica_.data_seconds()),
                      replica_.weight(), std::move(ranked)},
                     std::exchange(host_leaf_, {}), overlap.sums());
  }

  Lanes& lanes_;
  const int index_;
  BufferCache cache_;
  Replica replica_;
  // Before the buffers that borrow their memory.
  Floats host_weights_;
  Floats host_leaf_;
  Buffer weights_;
  Buffer leaf_;
};

Lanes::Lanes(const Workload& workload, const Hardware& hardware, int count, Callback callback,
             AheadCallback on_ahead)
    : workload_(workload),
      cache_options_(hardware.cache),
      callback_(std::move(callback)),
      on_ahead_(count == 1 ? std::move(on_ahead) : nullptr) {
  for (int lane = 0; lane < count; ++lane) {
    Device& device = *hardware.devices[lane];
    FloatPool::Allocator pinned;
    if (!device.is_host()) pinned = [&device](size_t size) { return device.AllocateHost(size); };
    leaves_.emplace_back(workload.graph.size(), pinned);
  }
  for (int lane = 0; lane < count; ++lane) {
    threads_.emplace_back(
        [this, lane, &device = *hardware.devices[lane]](const std::stop_token& stop) {
          ServeAndReport(
              [&] {
                RETURN_IF_ERROR(device.BindThread());
                return Lane(*this, lane, device, stop).Serve();
              },
              callback_);
        });
  }
}

Lanes::~Lanes() {
  for (std::jthread& thread : threads_) thread.request_stop();
  tasks_.Close();
}

void Lanes::Submit(std::vector<v1::Lease> leases, const std::shared_ptr<ArrivingWeights>& weights) {
  for (v1::Lease& lease : leases) {
    const auto tally = std::make_shared<Tally>(std::move(lease));
    for (int i = 0; i < tally->lease().assignments_size(); ++i) tasks_.Push({tally, i, weights});
  }
}

}  // namespace accrual

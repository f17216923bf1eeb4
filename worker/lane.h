// What takes an assignment from its weights to its part of a contribution.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "client/trainer.h"
#include "common/base/blocking_queue.h"
#include "common/base/stopwatch.h"
#include "common/tensor/auc.h"
#include "common/tensor/sum_tree.h"
#include "worker/execution_plan.h"
#include "worker/hardware.h"
#include "worker/workload.h"

namespace accrual {

// Gathers the lanes' parts of one lease on the host. Thread-safe.
class LeaseSum {
 public:
  // One assignment's part of a trailer.
  struct Outcome {
    PassTotals totals;
    CacheStats memory;
    v1::Timing timing;
    double weight = 0;
    std::vector<Ranked> ranked;
    RowSet rows;
  };

  LeaseSum(v1::Lease lease, const LeaseRunner::Callbacks& callbacks);

  const v1::Lease& lease() const { return lease_; }

  // Takes one bucket of a kOutput.
  void Add(const Instruction& output, const HostBuffer& values, FlatRange bucket);
  void MarkNonFinite();

  // Each assignment must be reported by both. The last call hands the result over.
  void Computed(int assignment, Outcome outcome);
  void CountDown(int assignments);

 private:
  const v1::Lease lease_;
  const LeaseRunner::Callbacks& callbacks_;
  std::vector<Outcome> outcomes_;  // Each belongs to its lane until the last report.
  std::atomic<int> reports_left_ = 2 * lease_.assignments_size();
  std::mutex mutex_;                             // Guards the rest, until the last report.
  std::map<size_t, SumTree<HostBuffer>> trees_;  // By the bucket's begin.
  LeaseResult result_;
};

// The leases of one Submit.
class LeaseBatch {
 public:
  // Waits until `parties` lanes are there, so that a collective's deadline need not cover a peer's
  // local pass. Fails on `stop`.
  absl::Status Meet(int meeting, size_t bucket, int parties, const std::stop_token& stop);

  std::deque<LeaseSum> sums;
  Stopwatch since_leases;

 private:
  std::mutex mutex_;  // Guards arrivals_.
  std::condition_variable_any met_;
  std::map<std::pair<int, size_t>, int> arrivals_;  // By meeting and bucket.
};

struct LaneTask {
  std::shared_ptr<LeaseBatch> batch;
  std::shared_ptr<ArrivingWeights> weights;
  Stage stage;
};

struct LaneQueue {
  BlockingQueue<LaneTask> tasks;
  std::atomic<int> load = 0;  // Tasks that are not done.
};

// What a worker's lanes share.
struct LaneContext {
  const Workload& workload;
  const Hardware& hardware;
  LeaseRunner::Callbacks callbacks;
  std::vector<size_t> cuts;  // Between the buckets.
  std::stop_token stop;
};

// Runs the queue's tasks on device `index`, until it is closed. A failure goes to on_result.
void RunLane(const LaneContext& context, int index, LaneQueue& queue);

}  // namespace accrual

#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "agent/lease_sum.h"
#include "agent/script.h"
#include "agent/task_rows.h"
#include "client/trainer.h"
#include "common/base/stopwatch.h"
#include "common/tensor/buffer_pool.h"

namespace accrual {

// Runs one session's leases on scripts, each of which is a lane with one assignment at a time.
class ScriptRunner : public LeaseRunner {
 public:
  // The scripts and the regions must outlive it.
  ScriptRunner(const std::vector<Script*>& scripts, const v1::Graph& graph, Regions& regions,
               Callbacks callbacks);
  ~ScriptRunner() override;

  absl::Status Submit(std::vector<v1::Lease> leases,
                      const std::shared_ptr<ArrivingWeights>& weights) override;

 private:
  struct Task {
    std::shared_ptr<LeaseSum> sum;
    int index = 0;
    std::shared_ptr<ArrivingWeights> weights;
    Stopwatch since_lease;
  };
  struct Lane {
    Script& script;
    const int index;
    ThreadPool helpers;
    BlockingQueue<Task> tasks = {};
    std::atomic<int> load = 0;
    HostBuffer scratch = {};  // For the script's keys and rows.
    std::jthread thread = {};
  };

  bool Hand(Lane& lane, const Task& task, const HostBuffer& gradient) const;
  bool Run(Lane& lane, Task task, const std::stop_token& stop);
  absl::Status Serve(Lane& lane, const v1::Lease& lease, const v1::ToAgent& request,
                     TaskRows& rows) const;
  bool Fail(const absl::Status& status) const;

  const Callbacks callbacks_;
  const v1::Graph graph_;
  Regions& regions_;
  const LeaseSum::Ranges trained_;
  BufferPool gradients_;
  std::vector<std::unique_ptr<Lane>> lanes_;
};

}  // namespace accrual

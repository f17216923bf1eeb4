#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "common/mailbox.h"
#include "worker/engine.h"
#include "worker/hardware.h"

namespace accrual {

// Lanes that each take the next assignment, and add their results on the host.
class Lanes : public Engine {
 public:
  // Uses the first `count` devices.
  Lanes(const Workload& workload, const Hardware& hardware, int count, Callback callback);
  ~Lanes() override;

  void Submit(std::vector<v1::Lease> leases, const std::shared_future<Floats>& weights) override;

 private:
  class Tally;
  struct Task {
    std::shared_ptr<Tally> tally;
    int index;
    std::shared_future<Floats> weights;
  };

  absl::Status Serve(Device& device, FloatPool& leaves, const std::stop_token& stop);

  const Workload& workload_;
  const CacheOptions cache_options_;
  const Callback callback_;
  // By lane. They outlive the threads, since freeing pinned memory changes a thread's GPU.
  std::deque<FloatPool> leaves_;
  Mailbox<Task> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "common/floats.h"
#include "common/mailbox.h"
#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "proto/wire.pb.h"
#include "worker/data/dataset.h"

namespace accrual {

// What a worker trains. It must outlive the lanes.
struct Workload {
  v1::Job job;
  v1::Graph graph;
  JobData data;
};

struct LeaseResult {
  v1::Trailer trailer;
  Floats contribution;  // Empty for a validation, or if it was not finite.
};

// Threads that each run one assignment at a time on a device of their own. The assignments of a
// lease spread over the lanes, and are added up in the sum tree.
class Lanes {
 public:
  // Called on a lane's thread, once for each lease, or with the error that ended the lane.
  using Callback = std::function<void(absl::StatusOr<LeaseResult>)>;

  Lanes(const Workload& workload, std::span<const std::unique_ptr<Device>> devices,
        const CacheOptions& cache_options, Callback callback);
  // Abandons the work in hand. Every future that was submitted must be ready by then.
  ~Lanes();

  // `weights` may still be arriving, and is empty if they never do.
  void Submit(v1::Lease lease, const std::shared_future<Floats>& weights);

 private:
  class Tally;
  struct Task {
    std::shared_ptr<Tally> tally;
    int index;
    std::shared_future<Floats> weights;
  };

  absl::Status Serve(Device& device, const std::stop_token& stop);

  const Workload& workload_;
  const CacheOptions cache_options_;
  const Callback callback_;
  FloatPool leaves_;
  Mailbox<Task> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace accrual

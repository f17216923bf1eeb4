// What the two ways of running leases, Lanes and Team, share.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <future>
#include <vector>

#include "common/floats.h"
#include "kernels/buffer_cache.h"
#include "kernels/step_data.h"
#include "proto/wire.pb.h"
#include "worker/data/dataset.h"

namespace accrual {

// What a worker trains. It must outlive the engine.
struct Workload {
  v1::Job job;
  v1::Graph graph;
  JobData data;

  std::vector<const Dataset*> datasets() const;
  const Dataset& DataFor(const v1::Lease& lease) const;
};

struct LeaseResult {
  v1::Trailer trailer;
  Floats contribution;  // Empty for a validation, or if it was not finite.
};

// Runs leases on a worker's devices, a thread for each.
class Engine {
 public:
  // Called on one of those threads, once for each lease, or with the error that ended the thread.
  using Callback = std::function<void(absl::StatusOr<LeaseResult>)>;

  // Abandons the work in hand. Every future that was submitted must be ready by then.
  virtual ~Engine() = default;

  // Leases on one version. `weights` may still be arriving, and is empty if they never do.
  virtual void Submit(std::vector<v1::Lease> leases, const std::shared_future<Floats>& weights) = 0;
};

// One assignment's part of a trailer.
struct Outcome {
  PassTotals totals;
  CacheStats memory;
};

LeaseResult MakeResult(const v1::Lease& lease, const std::vector<Outcome>& outcomes, Floats sum);

// The body of an engine's thread: runs `serve`, and reports its failure.
void ServeAndReport(const std::function<absl::Status()>& serve, const Engine::Callback& callback);

}  // namespace accrual

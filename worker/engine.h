// What the two ways of running leases, Lanes and Team, share.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/auc.h"
#include "common/floats.h"
#include "kernels/buffer_cache.h"
#include "kernels/step_data.h"
#include "proto/wire.pb.h"
#include "worker/arriving_weights.h"
#include "worker/data/job_data.h"
#include "worker/stall_watch.h"
#include "worker/stopwatch.h"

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
  Floats contribution;              // Empty for a validation.
  std::vector<Ranked> ranked = {};  // A validation's rows, if the model has two classes.
};

// Runs leases on a worker's devices, a thread for each.
class Engine {
 public:
  // Called on one of those threads, once for each lease, or with the error that ended the thread.
  using Callback = std::function<void(absl::StatusOr<LeaseResult>)>;

  // Abandons the work in hand. All weights must have come or been abandoned by then.
  virtual ~Engine() = default;

  // Leases on one version.
  virtual void Submit(std::vector<v1::Lease> leases,
                      const std::shared_ptr<ArrivingWeights>& weights) = 0;

  // Call it before Submit. `watch` must outlive the engine.
  void WatchWith(StallWatch& watch) { watch_ = &watch; }

 protected:
  StallWatch* watch() const { return watch_; }
  void NoteProgress() const {
    if (watch_ != nullptr) watch_->Progress();
  }

 private:
  StallWatch* watch_ = nullptr;
};

// One assignment's part of a trailer.
struct Outcome {
  PassTotals totals;
  CacheStats memory;
  std::optional<v1::Timing> timing = {};
  std::optional<double> weight = {};
  std::vector<Ranked> ranked = {};
};

// Times one assignment, from its creation on.
class AssignmentTimer {
 public:
  // `since_lease` must outlive it.
  AssignmentTimer(int lane, const Stopwatch& since_lease)
      : lane_(lane), since_lease_(since_lease) {}

  // As ArrivingWeights::Await, but fails if they never come.
  absl::StatusOr<Floats> Await(ArrivingWeights& weights, size_t count);
  v1::Timing Stop(double data_seconds) const;

 private:
  const int lane_;
  const Stopwatch& since_lease_;
  const double start_ = since_lease_.seconds();
  double pull_ = 0;
};

LeaseResult MakeResult(const v1::Lease& lease, const std::vector<Outcome>& outcomes, Floats sum);

// The body of an engine's thread: runs `serve`, and reports its failure.
void ServeAndReport(const std::function<absl::Status()>& serve, const Engine::Callback& callback);

}  // namespace accrual

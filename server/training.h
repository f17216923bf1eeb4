#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <utility>
#include <vector>

#include "server/arrivals.h"
#include "server/checkpointer.h"
#include "server/hang_watch.h"
#include "server/recorder.h"
#include "server/roster.h"
#include "server/sharded_model.h"
#include "server/validation.h"

namespace accrual {

// One incarnation of a job: from a checkpoint until the job ends, halts, or loses a shard. It takes
// answers to the model, and leases to the workers.
class Training {
 public:
  // All of these must outlive it.
  struct Context {
    const v1::Job& job;
    const v1::Graph& graph;
    const Surroundings& surroundings;
    const Keeper& keeper;
    Roster& roster;
    const Followers& followers;
    const Recorder::Watchers& watchers;
    HangWatch& hangs;
  };
  using Fault = std::pair<WorkerId, absl::Status>;

  // `own` is shard 0's part of the checkpoint, with the new incarnation, job and shard in its
  // manifest.
  Training(const Context& context, Checkpoint own, std::vector<v1::Shard> shards,
           std::vector<CheckpointId> kept);

  uint64_t run() const { return manifest_.run(); }
  int64_t incarnation() const { return manifest_.incarnation(); }
  int64_t version() const { return model_.own().position().version(); }
  int workers() const { return scheduler_.workers(); }
  Recorder& recorder() { return recorder_; }

  // These only take note. Advance acts.
  void AddWorker(WorkerId id, int lanes);
  void RemoveWorker(WorkerId id, const absl::Status& reason);
  void OnFailure(WorkerId id, std::string_view reason);
  void OnSaved(std::string_view file, const std::string& error);
  void OnTick() { ticked_ = true; }
  // These two return a fault of the sender's.
  absl::Status OnTrailer(WorkerId id, event::Received& received);
  absl::Status OnReport(int shard, const v1::Report& report);

  // Nothing is leased before this.
  void Open() { open_ = true; }
  // Stops where it is and writes a checkpoint, unless only the end is left to write.
  void Halt() { halting_ = true; }

  // Does all that can be done now. Returns a failure of the job.
  absl::Status Advance();
  // The workers that should go, and why.
  std::vector<Fault> TakeFaults() { return std::exchange(faults_, {}); }
  bool halted() const { return halted_; }
  // The whole weights, once the job has finished.
  const Floats& result() const { return result_; }

  // Writes the results. Returns `outcome`, or else its own failure.
  absl::Status End(const absl::Status& outcome);

  void Describe(v1::JobStatus& status) const;

 private:
  int64_t saved_version() const { return checkpointer_.saved_version(); }
  double now() const { return context_.surroundings.clock(); }
  absl::StatusOr<Grant> FindGrant(WorkerId id, int64_t lease) const;
  Recorder::Worker Introduce(WorkerId id) const;
  absl::Status OnStaged(int shard, const v1::Report::Staged& staged);

  int64_t BytesOf(const Codec& codec) const;
  absl::Status Update();
  void Take(Arrival arrival);
  void Retry(const Grant& grant, const Arrival& arrival);
  void Book();
  absl::Status Validate();
  void BeginValidation();
  absl::Status EndValidation(const Validation& validation);
  bool finished() const;
  void Dispatch();
  void Send(const std::vector<Grant>& grants);
  Weights WeightsFor(WorkerId id, int64_t version);
  void WindUp();
  Checkpointer::Mark mark() const;
  void BeginCheckpoint();
  std::string Where(const Grant& grant) const;
  absl::Status Diverged(const Grant& grant, std::string_view symptom) const;

  const Context context_;
  const v1::Manifest manifest_;  // Its checkpoints differ from this in position and record.
  const int64_t validation_rows_;
  const Plan plan_;
  ShardedModel model_;
  Recorder recorder_;
  Timekeeper timekeeper_;
  Scheduler scheduler_;
  Arrivals arrivals_;
  Checkpointer checkpointer_;

  // By round: of contributions that the weights do not include yet, and so no checkpoint may.
  std::map<int64_t, v1::Score> unbooked_;
  // Of the pinned version. An epoch ends with one, even if there are no rows to validate on.
  std::optional<Validation> validation_;
  std::optional<v1::Score> validation_total_;  // While the best weights are being gathered.
  Grant last_added_;
  std::optional<double> adding_since_;  // Until last_added_ is in the sum, or the weights.
  std::vector<Fault> faults_;
  absl::Status failure_;
  bool open_ = false;
  bool ticked_ = false;
  bool halting_ = false;
  bool last_checkpoint_begun_ = false;
  bool halted_ = false;
  Floats result_;
};

}  // namespace accrual

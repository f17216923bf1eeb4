#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/leader/auditor.h"
#include "server/leader/checkpointer.h"
#include "server/leader/hang_watch.h"
#include "server/leader/lease_sender.h"
#include "server/leader/model_gather.h"
#include "server/leader/pending_pushes.h"
#include "server/leader/shard_group.h"
#include "server/leader/validator.h"
#include "server/output/run_writer.h"
#include "server/shard/worker_table.h"

namespace accrual {

// One incarnation of a job: from a checkpoint or from memory until the job ends, halts, or loses a
// shard. It sends leases to the workers, and has the shards apply their answers.
class RoundLoop {
 public:
  // All of these must outlive it.
  struct Context {
    const v1::Job& job;
    const v1::Graph& graph;
    std::string_view constants;
    const Runtime& runtime;
    const ShardStore& store;
    WorkerTable& workers;
    const Followers& followers;
    Shard& own;
    const RunWriter::Watchers& watchers;
    HangWatch& hangs;
  };
  using Fault = std::pair<WorkerId, absl::Status>;

  enum class Origin : uint8_t {
    kCheckpoint,
    kReplay,  // A checkpoint whose successors are void, and are to be replaced at once.
    kMemory,
  };
  struct Start {
    v1::Manifest manifest;  // Of the state that it starts from, with the new incarnation.
    std::vector<v1::Shard> shards;
    std::vector<CheckpointId> kept;  // As Checkpointer takes them.
    Origin origin = Origin::kCheckpoint;
  };

  RoundLoop(const Context& context, Start start);
  ~RoundLoop() { context_.own.Bind({}); }

  uint64_t run() const { return manifest_.run(); }
  int64_t incarnation() const { return manifest_.incarnation(); }
  int64_t version() const { return shards_.own().position().version(); }
  int workers() const { return scheduler_.workers(); }
  int64_t scripts() const;  // Each lane of an external job is one.
  RunWriter& writer() { return writer_; }

  // These only record the event. Advance then acts on it.
  void AddWorker(WorkerId id, int lanes);
  void RemoveWorker(WorkerId id, const absl::Status& reason);
  void OnFailure(WorkerId id, std::string_view reason);
  void OnSaved(std::string_view file, const std::string& error);
  // Halts, so that these can move into the flat buffer.
  void OnWrittenConstants(const std::set<std::string>& names) {
    written_constants_.insert(names.begin(), names.end());
  }
  void OnTick();
  void OnPartial(const event::Partial& partial) { shards_.own().StagePart(partial); }
  // An error from these three is the sender's fault.
  absl::Status OnPull(WorkerId id, v1::Pull pull) {
    return shards_.own().Pull(id, std::move(pull));
  }
  absl::Status OnTrailer(WorkerId id, event::Received& received);
  absl::Status OnReport(int shard, const v1::Report& report);

  // Nothing is leased before this.
  void Open() { open_ = true; }
  void HoldAll() { shards_.HoldAll(); }
  // Stops where it is and writes a checkpoint, unless only the end is left to write.
  void Halt() { halting_ = true; }

  // Does all that can be done now. An error ends the job.
  absl::Status Advance();
  // The workers to drop, and why.
  std::vector<Fault> TakeFaults() { return std::exchange(faults_, {}); }
  bool halted() const { return halted_; }
  // If it has halted for these, it has written no checkpoint, and Whole returns its state.
  const std::set<std::string>& written_constants() const { return written_constants_; }
  Checkpoint Whole();
  // Set if it has halted, with no checkpoint, because an audit has found this worker faulty.
  const std::optional<Auditor::Identity>& faulty() const { return auditor_.faulty(); }
  std::optional<std::string> TakeDoubt() { return auditor_.TakeDoubt(); }
  // Not OK if it has halted because a shard's tables have no more room.
  const absl::Status& room() const { return room_; }
  // Whether the job has finished, and only End is left.
  bool done() const { return done_; }

  // Writes the results. Returns `outcome`, or else its own failure.
  absl::Status End(const absl::Status& outcome);

  // See Feed.record.
  std::string RecordForStandby(bool whole);
  void Describe(v1::JobStatus& status) const;

 private:
  int64_t saved_version() const { return checkpointer_.newest().version; }
  double now() const { return context_.runtime.clock(); }
  absl::StatusOr<Grant> FindGrant(WorkerId id, int64_t lease) const;
  RunWriter::Worker DescribeWorker(WorkerId id) const;
  absl::Status OnStaged(int shard, const v1::Report::Staged& staged);

  void Update();
  void Audit();
  void Take(Push push);
  void NoteHost(uint64_t host);
  void Settle(const Grant& grant, const Push& push, bool add, bool audited = false);
  void Retry(const Grant& grant, const Push& push);
  void RecordScores();
  void FollowStream();
  bool finished() const;
  void Dispatch();
  absl::Status Finish();
  Checkpointer::Mark mark() const;
  v1::Manifest ManifestNow();
  std::string Where(const Grant& grant) const;
  absl::Status Diverged(const Grant& grant, std::string_view symptom) const;

  const Context context_;
  const v1::Manifest manifest_;  // Its checkpoints differ from this in position and record.
  const Plan plan_;
  ShardGroup shards_;
  TableGather tables_;
  ModelGather model_;
  RunWriter writer_;
  TimeSplitter time_split_;
  Scheduler scheduler_;
  LeaseSender leases_;
  PendingPushes pushes_;
  Checkpointer checkpointer_;
  Validator validator_;
  Auditor auditor_;
  std::set<WorkerId> hosts_noted_;

  // By round: of contributions that the weights do not include yet, and so no checkpoint may.
  std::map<int64_t, v1::Score> unrecorded_;
  bool unrecorded_stop_ = false;
  Grant last_added_;
  std::optional<double> adding_since_;  // Until last_added_ is in the sum, or the weights.
  std::vector<Fault> faults_;
  absl::Status failure_;
  absl::Status room_;
  bool open_ = false;
  bool ticked_ = false;
  bool halting_ = false;
  bool last_checkpoint_begun_ = false;
  bool halted_ = false;
  bool done_ = false;
  std::set<std::string> written_constants_;
};

}  // namespace accrual

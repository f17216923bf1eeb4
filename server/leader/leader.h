#pragma once

#include <absl/status/status.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "server/checkpoint/fault_log.h"
#include "server/checkpoint/store.h"
#include "server/event.h"
#include "server/leader/hang_watch.h"
#include "server/leader/round_loop.h"
#include "server/leader/shard_group.h"
#include "server/leader/worker_sessions.h"
#include "server/shard/worker_table.h"
#include "server/standby/standby_link.h"
#include "server/standby/takeover.h"

namespace accrual {

struct LeaderOptions {
  int shards = 1;
  int min_workers = 1;  // For a job's first round; later any number will do.
  double lease_seconds = 10;
  double hang_timeout = HangWatch::kDefaultTimeout;
  // How long it waits for a missing follower, and with no worker.
  double follower_timeout = 600;
  std::optional<double> worker_timeout = {};

  // What a new run starts from, as MakeFirstCheckpoint takes it. Without one, the folder's run is
  // resumed. Without buffers, the weights come from the first worker or `make_model`.
  std::optional<Checkpoint> start_from = {};
  Bytes start_constants = {};  // Those of its graph.
  uint64_t new_run = 1;        // Its id; not 0.
  bool overwrite = false;      // It may replace a run that the followers hold.
  // The folder's run has finished, and the leader only tells that to peers that connect.
  bool finished = false;

  // For a new run of a job that FollowsColumns, once the first worker has read them: the graph, and
  // what to start from.
  std::function<absl::StatusOr<std::pair<v1::Graph, Checkpoint>>(const v1::Preprocessing&)>
      make_model = {};

  // Called once the run is on disk, and work is handed out.
  std::function<void()> on_started = {};
  // Called once after that, when there is a worker to hand it to.
  std::function<void()> on_working = {};
  RunWriter::Watchers watchers = {};
};

// The primary of shard 0. Starts a RoundLoop whenever all followers are there, stops it when one is
// lost, and ends the job. Each starts from what the shards have in memory if that fits together,
// and otherwise from a checkpoint. WorkerSessions handles the workers.
class Leader : public StateMachine {
 public:
  // The references must outlive the leader. The graph is empty if the first worker decides it.
  Leader(const v1::Job& job, v1::Graph graph, const Runtime& runtime, LeaderOptions options,
         Takeover takeover);

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }
  bool delivering() const override { return !receiving_model_.empty(); }

 private:
  enum class Phase : uint8_t {
    kWaiting,   // For followers, or for a new run's first worker.
    kStarting,  // The followers are loading their state.
    kRunning,
  };

  // An error from these is the sender's fault, and ends only its stream.
  absl::Status OnMessage(event::Received& received);
  absl::Status OnOffer(const std::shared_ptr<PeerStream>& stream, const v1::Report::Offer& offer);
  absl::Status OnReport(int shard, const v1::Report& report);
  void OnTick();
  void AdvanceStandby();
  void SendLeaders(PeerStream& stream) const;
  void HandleAfterEnd(const Event& event);
  void Disconnect(PeerStream& stream, const absl::Status& reason);

  // An error from these ends the job.
  absl::Status Advance();
  absl::Status Start();
  absl::Status WriteFirstCheckpoint(Checkpoint source, WorkerTable::Peer& first_worker,
                                    int64_t incarnation);
  absl::Status Resume(int64_t incarnation);
  // Returns false if the shards' memories do not fit together.
  absl::StatusOr<bool> ResumeFromMemory(int64_t incarnation);
  absl::Status TakeLayout(const v1::Graph& graph);
  v1::Order::Start StartFor(const v1::Manifest& manifest) const;
  void Enter(RoundLoop::Start start);
  absl::Status Launch();
  absl::Status Train();

  absl::Status MoveWrittenConstants();
  void BarWorker(const Auditor::Identity& faulty);
  void AddFault(v1::Faults::Fault fault);
  void DiscardMemory();
  void RollBack();
  void Stop(const absl::Status& reason);
  void End(absl::Status outcome);
  void SendModel(PeerStream& stream, bool has_constants);
  std::string State() const;
  void Describe(v1::JobStatus& status);

  const v1::Job& job_;
  v1::Graph graph_;
  Bytes constants_;
  const Runtime& runtime_;
  LeaderOptions options_;
  std::vector<v1::Shard> shards_;  // Set once there is a checkpoint to go on from.
  ShardStore store_;
  WorkerTable workers_;
  HangWatch hangs_;
  Followers followers_;
  std::map<int, int64_t> follower_terms_;  // Of their latest offers.
  FaultLog faults_;
  WorkerSessions sessions_;  // Open in kRunning.
  // Shard 0, and whether the next incarnation may start from it, with one of the two records.
  Takeover own_;
  bool memory_counts_ = true;
  StandbyLink standby_;
  bool holds_all_ = false;              // Some shard has a standby.
  std::optional<v1::Leaders> leaders_;  // As the peers were told.
  std::set<const PeerStream*> receiving_model_;

  Phase phase_ = Phase::kWaiting;
  // After a rollback it only serves for the status and the summary.
  std::unique_ptr<RoundLoop> rounds_;
  RoundLoop::Origin origin_ = RoundLoop::Origin::kCheckpoint;
  bool fresh_ = false;        // Whether rounds_ is a new run's first.
  bool launched_ = false;     // Whether rounds_ has ever run.
  bool job_changed_ = false;  // Since the folder's job.yaml was written.
  v1::Job job_before_;        // That of the checkpoint.
  bool started_ = false;
  std::string rollback_cause_ = "shard 0 was started again";
  double had_followers_at_;
  double had_workers_at_;
  std::optional<absl::Status> stop_;  // The outcome, once the training has halted.
  std::optional<absl::Status> outcome_;
  absl::Status peer_outcome_;  // What peers are told of the outcome.
};

}  // namespace accrual

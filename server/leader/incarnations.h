#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "server/checkpoint/fault_log.h"
#include "server/leader/leader_options.h"
#include "server/leader/round_loop.h"
#include "server/standby/standby_link.h"
#include "server/standby/takeover.h"

namespace accrual {

// Makes each incarnation's RoundLoop, and keeps what the next one starts from: what the shards have
// in memory if that fits together, and otherwise a checkpoint. Any error from it ends the job.
class Incarnations {
 public:
  // All of these must outlive it, but for the last, which it does not use at its start or end.
  struct Context {
    const v1::Job& job;
    const Runtime& runtime;
    LeaderOptions& options;
    WorkerTable& workers;
    HangWatch& hangs;
    Followers& followers;
    StandbyLink& standby;
  };

  Incarnations(const Context& context, v1::Graph graph, Takeover takeover);

  // What workers are to read their data by.
  v1::Preprocessing Preprocessing() const;
  // Before all that follows.
  absl::Status OpenFolder();
  // Needs all followers' offers, and for a new run its `first_worker`. Returns false if it has
  // refused a follower instead. See Recover for `overwrite`.
  absl::StatusOr<bool> Start(WorkerTable::Peer* first_worker, bool overwrite);
  // Once the followers have their state.
  absl::Status Launch();
  // Some shard has a standby, so from now on every update is held.
  void HoldAll() { holds_all_ = true; }
  // Call it after each RoundLoop::Advance. It stores what that has found or halted for.
  absl::Status OnAdvanced();
  void OnTick() { faults_.Flush(runtime_.disk).IgnoreError(); }
  // The reason for the next start, for the metrics.
  void SetCause(std::string cause) { cause_ = std::move(cause); }
  // The loop will not advance again.
  void Pause();

  // After a pause it only serves for the status and the summary. Null before the first start.
  RoundLoop* rounds() const { return rounds_.get(); }
  bool launched() const { return launched_; }  // Whether that has ever run.
  bool holds_all() const { return holds_all_; }
  bool job_changed() const { return job_changed_; }  // Since the folder's job.yaml was written.
  // These four change with a start.
  const v1::Graph& graph() const { return graph_; }
  const Bytes& constants() const { return constants_; }
  const std::vector<v1::Shard>& shards() const { return shards_; }
  const FaultLog& faults() const { return faults_; }

 private:
  absl::Status WriteFirstCheckpoint(Checkpoint source, WorkerTable::Peer& first_worker,
                                    int64_t incarnation);
  absl::StatusOr<bool> Resume(int64_t incarnation, bool overwrite);
  // Returns false if the shards' memories do not fit together.
  absl::StatusOr<bool> ResumeFromMemory(int64_t incarnation);
  absl::Status TakeLayout(const v1::Graph& graph);
  // Makes the manifest that of the new incarnation.
  v1::Order::Start Renew(v1::Manifest& manifest, int64_t incarnation) const;
  void Enter(RoundLoop::Start start);
  absl::Status MoveWrittenConstants();
  void OnFaulty(const Auditor::Identity& faulty);
  void AddFault(v1::Faults::Fault fault);
  void DiscardMemory();

  const Context context_;
  const v1::Job& job_;
  const Runtime& runtime_;
  LeaderOptions& options_;
  Followers& followers_;
  v1::Graph graph_;
  Bytes constants_;
  std::vector<v1::Shard> shards_;
  ShardStore store_;
  FaultLog faults_;
  // Shard 0, and whether the next incarnation may start from it, with one of the two records.
  Takeover own_;
  bool memory_counts_ = true;
  bool holds_all_ = false;
  std::unique_ptr<RoundLoop> rounds_;
  RoundLoop::Origin origin_ = RoundLoop::Origin::kCheckpoint;
  bool fresh_ = false;  // Whether rounds_ is a new run's first.
  bool launched_ = false;
  bool job_changed_ = false;
  v1::Job job_before_;  // That of the checkpoint.
  std::string cause_;
};

}  // namespace accrual

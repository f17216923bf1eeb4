#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/checkpoint/fault_log.h"
#include "server/event.h"
#include "server/leader/hang_watch.h"
#include "server/leader/round_loop.h"
#include "server/leader/shard_group.h"
#include "server/shard/worker_table.h"

namespace accrual {

// Shard 0's side of the workers' streams. It checks each worker, adds it to the running RoundLoop
// with a Seat message, and forwards its answers. While no loop runs, workers wait.
class WorkerSessions {
 public:
  // The references must outlive it, and what they refer to may change.
  struct Context {
    const v1::Job& job;
    const v1::Graph& graph;
    const Bytes& constants;
    const std::vector<v1::Shard>& shards;
    const std::optional<Checkpoint>& start_from;  // Until a new run has started from it.
    WorkerTable& workers;
    HangWatch& hangs;
    const Followers& followers;
    const FaultLog& faults;
    double lease_seconds;
    // Its version is the run's. The rest is for Welcome.trained_with.
    v1::Preprocessing preprocessing;
  };

  explicit WorkerSessions(const Context& context) : context_(context) {}

  // An error from these two is the sender's fault.
  absl::StatusOr<WorkerId> Welcome(const std::shared_ptr<PeerStream>& stream,
                                   const v1::Hello& hello);
  absl::Status OnMessage(WorkerId id, event::Received& received);
  // The worker has opened its stream to that follower. Call it only between Open and Close.
  void OnJoined(int shard, WorkerId id);
  void Drop(WorkerId id, absl::Status reason);
  // Refuses the worker for good, with any later stream of its process.
  void Bar(const Auditor::Identity& faulty);

  // The worker whose data and platform a new run records, or null until there is one.
  WorkerTable::Peer* FirstWorker();
  // Drops the waiting workers that `rounds` refuses, and returns whether any is left.
  bool AnyFits(RoundLoop& rounds);

  // Seats workers in `rounds`, which must live until Close.
  void Open(RoundLoop& rounds);
  // Ends the streams of all workers, unless they were still waiting for a seat.
  void Close(const absl::Status& reason);

 private:
  absl::Status OnReady(WorkerId id, WorkerTable::Peer& peer, const v1::Ready& ready);
  absl::Status LayOutModel(WorkerTable::Peer& peer, const v1::Ready& ready, const v1::Graph* stored,
                           bool same_run);
  absl::Status Check(WorkerTable::Peer& peer, RoundLoop& rounds);
  absl::Status Seat(WorkerId id, WorkerTable::Peer& peer);
  void SendConstants(const WorkerTable::Peer& peer) const;
  absl::Status OnWrittenConstants(const v1::ClientMessage& message);
  void CountStream(WorkerId id, WorkerTable::Peer& peer);
  // Drops those for whom `step` fails, and returns whether any is left.
  bool ForEachReady(absl::FunctionRef<absl::Status(WorkerId, WorkerTable::Peer&)> step);

  const Context context_;
  WorkerId next_id_ = 0;
  std::set<std::string> logged_notes_;
  // These two are set while it is open.
  RoundLoop* rounds_ = nullptr;
  BufferPool staging_{0};
};

}  // namespace accrual

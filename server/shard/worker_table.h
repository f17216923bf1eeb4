#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/peer_stream.h"
#include "server/schedule/scheduler.h"

namespace accrual {

// The time between ticks, as far as it counts against a silent peer. A longer gap means that this
// server was suspended or busy.
class TickGap {
 public:
  double Next(double now);

 private:
  double ticked_at_ = 0;
};

// The workers that have a stream to this shard, and how long each has been silent.
class WorkerTable {
 public:
  struct Peer {
    std::shared_ptr<PeerStream> stream;
    std::string name = {};  // Printable.
    double silent_seconds = 0;

    // The rest is for shard 0.
    uint64_t run = 0;
    uint64_t process = 0;
    uint64_t host = 0;  // A hash of its name; 0 if it gave none.
    std::optional<v1::Ready> ready = {};
    // Of an external model: as it has described it, and its initial weights once it was asked for
    // them.
    v1::Graph graph = {};
    bool asked = false;
    HostBuffer initial_weights = {};
    std::string initial_constants = {};
    // The number of shards that it has connected to. It gets work once that is all of them.
    int streams = 0;
    int64_t version_sent = -1;
    v1::ServerMessage leases = {};  // To be sent with the next weights.
  };

  Peer& Add(WorkerId id, Peer peer);
  // Ends its stream, unless that has ended.
  void Remove(WorkerId id, const absl::Status& reason);
  void RemoveAll(const absl::Status& reason);

  std::optional<WorkerId> IdOf(const PeerStream* stream) const;
  Peer* Find(WorkerId id);
  std::map<WorkerId, Peer>& peers() { return peers_; }
  // As in "worker 3 (host:4711)".
  std::string NameOf(WorkerId id) const;

  // Whether any of them has been heard of within that time.
  bool HeardWithin(double seconds) const;
  // Call it on every tick. Returns those that have been silent for longer than the lease.
  std::vector<WorkerId> Expired(double now, double lease_seconds);

 private:
  std::map<const PeerStream*, WorkerId> ids_;
  std::map<WorkerId, Peer> peers_;
  TickGap gap_;
};

// The most versions of the weights that can be on their way to a worker that reads them: each goes
// with a lease that it has yet to answer.
inline int Backlog(const v1::Job& job) { return job.training().slots() + 2; }

// Added to a lease's version, so that a worker tells these weights from the rounded ones.
inline constexpr int64_t kUncompressed = int64_t{1} << 62;

absl::Status CheckProtocol(const v1::Hello& hello);
absl::Status LeaseExpired(double lease_seconds);
absl::Status NoWorkerFor(double seconds);

// A peer has broken the protocol.
inline absl::Status Violation(std::string_view what) { return absl::FailedPreconditionError(what); }

}  // namespace accrual

// The inputs of a server's state machine: its events, and the services that it uses.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "common/base/disk.h"
#include "common/net/connection.h"
#include "common/tensor/rows.h"
#include "proto/status.pb.h"
#include "server/peer_stream.h"

namespace accrual {
namespace event {

// A message that is more than a heartbeat or a chunk.
struct Received {
  std::shared_ptr<PeerStream> stream;
  v1::ClientMessage message;  // With a trailer, its `outputs` are all that came before it.
  // With a trailer: all of the chunks that came before it, or nothing if there were none.
  HostBuffer contribution = {};
  bool known_finite = false;  // It needs no more checking.
  bool shared = false;        // It came through shared memory.
  // The stream is not read while this lives, so no peer can flood the server.
  std::shared_ptr<void> receipt = nullptr;
  RowSet rows = {};  // With a trailer: all that came before it, unchecked.
};

// The end of a contribution, whose rest is still to come. Only `values` from `begin` on may be
// read.
struct Partial {
  std::shared_ptr<PeerStream> stream;
  v1::Slots slots;  // The worker's unchecked hint.
  HostBuffer values;
  size_t begin = 0;
};

struct Left {
  std::shared_ptr<PeerStream> stream;
  absl::Status reason = absl::OkStatus();  // OK if the peer hung up, or was lost.
};

// These three are about a follower's stream to shard 0, or a standby's to its primary.
struct LeaderConnected {
  std::shared_ptr<Connection> leader;
};
struct Ordered {
  v1::ServerMessage message;
  // Only so many live at a time, or a leader could send rows faster than they are loaded.
  std::shared_ptr<void> receipt = nullptr;
};
struct LeaderLost {
  absl::Status reason;
  bool for_good = false;
};

// A checkpoint file has been written, or could not be.
struct Saved {
  std::string file;
  absl::Status status;
};

// A background task has ended, and this is what follows from it on the server's thread.
struct Done {
  std::function<void()> then;
};

// A request for the status. The answer is sent when the event is destroyed.
struct Asked {
  std::shared_ptr<v1::JobStatus> answer;

  // `send` gets an answer without a state if the state machine has stopped.
  static Asked Then(std::function<void(const v1::JobStatus&)> send) {
    return {{new v1::JobStatus, [send = std::move(send)](const v1::JobStatus* answer) {
               send(*std::unique_ptr<const v1::JobStatus>(answer));
             }}};
  }
};

struct Tick {};
struct Interrupt {};

}  // namespace event

using Event = std::variant<event::Tick, event::Received, event::Partial, event::Left,
                           event::LeaderConnected, event::Ordered, event::LeaderLost, event::Saved,
                           event::Done, event::Asked, event::Interrupt>;

inline constexpr double kTickSeconds = 0.05;

// Seconds on a steady clock, since the server started.
using Clock = std::function<double()>;

struct Runtime {
  using Task = std::function<std::optional<Event>()>;

  Disk& disk;
  Clock clock;
  // Runs tasks in order, on another thread. What one returns comes back as an event.
  std::function<void(Task)> background;
  size_t table_memory = SIZE_MAX;  // In bytes.
  // As `background`, but after so many seconds, and on a thread that no checkpoint holds up. Any
  // thread may call it.
  std::function<void(double, Task)> later = {};
};

// The state machine of one server process. It takes events one at a time, and knows no gRPC.
class StateMachine {
 public:
  virtual ~StateMachine() = default;

  virtual void Handle(Event event) = 0;
  // Set once the process should end; kCancelled if it was interrupted.
  virtual const std::optional<absl::Status>& outcome() const = 0;
  // Whether a result is still being sent to a peer, so that the process should not exit yet.
  virtual bool delivering() const { return false; }
};

}  // namespace accrual

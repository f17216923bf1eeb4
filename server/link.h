// What passes between the coordinator and a transport.
#pragma once

#include <absl/status/status.h>

#include <memory>

#include "common/floats.h"
#include "proto/wire.pb.h"

namespace accrual {

// The way to one worker. Neither call blocks, and both do nothing once the stream has ended.
class Link {
 public:
  virtual ~Link() = default;

  // `weights`, unless empty, go out in chunks that start in this message.
  virtual void Send(v1::ServerMessage message, Floats weights) = 0;
  // Ends the stream, and drops what has not been sent.
  virtual void Close(const absl::Status& reason) = 0;
};

struct Event {
  enum class Kind : uint8_t { kMessage, kLeft, kInterrupt };

  Kind kind = Kind::kMessage;
  std::shared_ptr<Link> link = nullptr;
  v1::WorkerMessage message = {};
  // With a trailer: all of the chunks that came before it, or nothing if there were none.
  Floats contribution = {};
};

}  // namespace accrual

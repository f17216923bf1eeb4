#pragma once

#include <absl/status/status.h>

#include "common/floats.h"
#include "proto/wire.pb.h"

namespace accrual {

// The dialling end of a stream to a server. One thread receives; any may send or cancel.
class Connection {
 public:
  virtual ~Connection() = default;

  // Never blocks. `contribution`, unless empty, goes out in chunks, and `message` with the last.
  virtual void Send(v1::ClientMessage message, Floats contribution) = 0;
  // From now on, sends an empty message whenever it has sent nothing for that long.
  virtual void SetHeartbeat(double seconds) = 0;
  // Returns false once the stream has ended; Finish then says why.
  virtual bool Receive(v1::ServerMessage& message) = 0;
  virtual void Cancel() = 0;
  // Call it at most once, after Receive has returned false.
  virtual absl::Status Finish() = 0;
};

// Whether a stream that ended so was lost, and is worth dialling again. Otherwise the server has
// had its say.
inline bool IsLoss(const absl::Status& end) {
  return !end.ok() && !absl::IsAborted(end) && !absl::IsInvalidArgument(end) &&
         !absl::IsFailedPrecondition(end);
}

}  // namespace accrual

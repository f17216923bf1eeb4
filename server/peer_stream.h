#pragma once

#include <absl/status/status.h>

#include <optional>

#include "common/tensor/buffer_pool.h"
#include "common/tensor/codec.h"
#include "common/tensor/host_buffer.h"
#include "proto/wire.pb.h"

namespace accrual {

// The most that one validation's outputs may take, since one message has to hold them.
inline constexpr size_t kMaxOutputBytes = size_t{1} << 30;

struct Weights {
  HostBuffer values = {};
  Codec codec = {};
};

// The server's end of a stream from a worker, a follower or a standby. No call blocks, and none
// does anything once the stream has ended.
class PeerStream {
 public:
  virtual ~PeerStream() = default;

  // Starts to accept contributions, staged in buffers of `staging`. The stream is ended if more
  // than `backlog` versions of the weights wait to go out.
  virtual void Accept(const BufferPool& staging, int backlog) = 0;
  // `weights`, unless empty, follow the message.
  virtual void Send(v1::ServerMessage message, Weights weights) = 0;
  // Empty unless the peer takes these through shared memory. The loan must then be sent.
  virtual std::optional<v1::Loan> Lend(const HostBuffer&) { return std::nullopt; }
  // From now on, sends an empty message at that interval, however busy the server's thread is.
  virtual void SendHeartbeats(double /*seconds*/) {}
  // Ends the stream. Unless `reason` is a loss, the messages without weights still go out.
  virtual void Close(const absl::Status& reason) = 0;

  // Whether any message has come since the last call, be it a heartbeat or a chunk. Also true while
  // the server itself keeps the stream waiting.
  virtual bool TakeHeard() = 0;
  // Whether any chunk has come or gone since the last call.
  virtual bool TakeMoved() { return false; }
};

}  // namespace accrual

#pragma once

#include <span>
#include <vector>

#include "common/connection.h"
#include "common/float_pool.h"
#include "worker/engine.h"

namespace accrual {

// Sends each shard its part of a contribution. Not thread-safe.
class Pusher {
 public:
  // `connections` are by shard, and must outlive it. With `pinned`, contributions come in memory
  // that cannot be shared.
  Pusher(const v1::Seat& seat, std::vector<Connection*> connections, const Codec& codec, int lanes,
         bool pinned);

  // As Connection::SendAhead.
  void PushAhead(const Floats& contribution, size_t begin);
  // May wait for earlier pushes to leave.
  void Push(const LeaseResult& result);

 private:
  void SendOutputs(std::span<const Ranked> ranked);

  const std::vector<v1::Shard> shards_;
  const std::vector<Connection*> connections_;
  const Codec codec_;
  const int lanes_;
  const bool pinned_;
  FloatPool copies_;
  bool begun_ = false;  // Some of the next contribution may have gone ahead.
};

}  // namespace accrual

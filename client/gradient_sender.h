#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/trainer.h"
#include "common/net/connection.h"

namespace accrual {

// Sends each shard its part of a contribution: in buckets while the backward pass goes on, or as a
// loan at its end. A stream carries one contribution at a time. Not thread-safe.
class GradientSender {
 public:
  // `connections` are by shard, and must outlive it.
  GradientSender(const v1::Seat& seat, const std::vector<Connection*>& connections,
                 v1::Training training, int lanes);

  // As LeaseRunner's on_gradient. Does nothing while another lease's contribution is under way.
  void SendAhead(const v1::Lease& lease, const HostBuffer& contribution, size_t begin);
  // The same for on_bucket, under a plain codec. No two buckets of a lease may overlap.
  void SendBucket(const v1::Lease& lease, const HostBuffer& contribution, size_t begin, size_t end);
  // May wait for earlier contributions to leave.
  void Send(LeaseResult result);

 private:
  class Stream;

  // A contribution that has begun to leave.
  struct Push {
    int64_t lease = 0;
    bool has_chunks = false;
  };

  void Finish(const LeaseResult& result, bool has_chunks);

  const v1::Training training_;
  const int lanes_;
  std::vector<std::shared_ptr<Stream>> streams_;
  std::optional<Push> under_way_;
  std::vector<LeaseResult> waiting_;  // For that one's end.
};

}  // namespace accrual

#pragma once

#include <vector>

#include "server/leader/hang_watch.h"
#include "server/leader/shard_group.h"
#include "server/leader/validation.h"

namespace accrual {

// Sends the scheduler's grants to their workers as leases, and has the shards send any weights that
// those lack.
class LeaseSender {
 public:
  // The references must outlive it. It counts the bytes of the weights in `record`.
  LeaseSender(const Plan& plan, const Scheduler& scheduler, ShardGroup& shards,
              WorkerTable& workers, HangWatch& hangs, v1::Record& record)
      : plan_(plan),
        scheduler_(scheduler),
        shards_(shards),
        workers_(workers),
        hangs_(hangs),
        record_(record) {}

  // The grants are of one kind. A scoring needs its `validation`.
  void Send(const std::vector<Grant>& grants, const Validation* validation = nullptr);

  // Of the whole model on the wire.
  int64_t BytesOf(const Codec& codec) const;
  // A round as users count it. A stream skips the numbers of the rounds that it does not need.
  int64_t StepOf(int64_t round) const {
    return plan_.stream() ? shards_.own().position().version() : round;
  }

 private:
  v1::Lease LeaseFor(const Grant& grant) const;
  void SendWithWeights(WorkerId id, v1::ServerMessage leases, int64_t version);

  const Plan& plan_;
  const Scheduler& scheduler_;
  ShardGroup& shards_;
  WorkerTable& workers_;
  HangWatch& hangs_;
  v1::Record& record_;
};

}  // namespace accrual

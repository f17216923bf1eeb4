#pragma once

#include <absl/status/status.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "server/checkpoint/store.h"
#include "server/shard/parameter_store.h"
#include "server/shard/worker_table.h"

namespace accrual {

// One server's part of the model, for one incarnation. It decides nothing: it stages what workers
// push, carries out the leader's orders, and reports back, whether the leader is in this process or
// in another.
class Shard {
 public:
  struct Context {
    WorkerTable& workers;
    const ShardStore& store;
    std::function<void(v1::Report)> report;
    // What else its checkpoints hold, if anything.
    std::function<v1::Manifest()> manifest = {};
  };

  // `buffers` are as ParameterStore takes them.
  Shard(v1::Order::Start start, v1::Shard range, std::vector<HostBuffer> buffers, Context context);

  // See Aggregator::AddEarly.
  void StagePart(const event::Partial& partial);
  // Holds a whole contribution until an order settles it. An error is the worker's fault.
  // It takes the buffer out of the event, so that a loan is returned with the next weights. Any
  // later, and the worker would need a second buffer.
  absl::Status Stage(WorkerId worker, event::Received& received);
  // Fails if the order does not fit. Once the weights have diverged, it does nothing.
  absl::Status Execute(const v1::Order& order);

  const ParameterStore& parameters() const { return parameters_; }
  const v1::Position& position() const { return parameters_.position(); }
  // Whether an update is waiting for its gradient's norm.
  bool update_due() const { return !aggregator_.due().empty(); }
  // Whether the weights include all that was added.
  bool settled() const { return aggregator_.empty(); }

 private:
  bool ScaleTrained(float factor, const HostBuffer& part);
  void Report(const HostBuffer& buffer) const;
  void Serve(const v1::Order::Serve& serve);
  absl::Status Settle(const v1::Order::Settle& settle);
  void Update(std::optional<double> norm);
  void Save() const;

  const v1::Order::Start start_;
  const v1::Shard range_;
  const Context context_;
  const Plan plan_;
  ThreadPool threads_;
  Aggregator aggregator_;
  ParameterStore parameters_;
  std::map<std::pair<WorkerId, int64_t>, HostBuffer> staged_;  // By worker and lease.
  bool diverged_ = false;
};

inline absl::Status OrderDoesNotFit() {
  return absl::InternalError("an order of shard 0 does not fit this shard");
}

}  // namespace accrual

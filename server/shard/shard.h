#pragma once

#include <absl/status/status.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/checkpoint/store.h"
#include "server/shard/parameter_store.h"
#include "server/shard/worker_table.h"
#include "server/table/table_saver.h"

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

  // What it starts from.
  struct State {
    // With empty tables, for the shard `range` of that incarnation.
    State(const v1::Order::Start& start, const v1::Shard& range, size_t table_memory);

    // Takes the buffers and the rows. Fails as TableStore::Load does.
    absl::Status Load(Checkpoint checkpoint);

    std::vector<HostBuffer> buffers;  // As ParameterStore takes them.
    std::unique_ptr<TableStore> tables;
    RowFiles row_files;  // As TableSaver takes them.
  };

  Shard(v1::Order::Start start, v1::Shard range, State state, Context context);

  // See Aggregator::AddEarly.
  void StagePart(const event::Partial& partial);
  // Holds a whole contribution until an order settles it. An error is the worker's fault.
  // It takes the buffer out of the event, so that a loan is returned with the next weights. Any
  // later, and the worker would need a second buffer.
  absl::Status Stage(WorkerId worker, event::Received& received);
  // Answers once it has the pull's version. An error is the worker's fault.
  absl::Status Pull(WorkerId worker, v1::Pull pull);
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
  absl::Status Apply(Contribution& gradient, double norm);
  void ReportSquares(const Contribution& gradient);
  void AnswerPulls();
  absl::Status ReportRows(const v1::Order::ReadRows& wanted) const;
  void Save();

  const v1::Order::Start start_;
  const v1::Shard range_;
  const Context context_;
  const Plan plan_;
  ThreadPool threads_;
  Aggregator aggregator_;
  ParameterStore parameters_;
  const std::unique_ptr<TableStore> tables_;
  TableSaver saver_;
  std::map<std::pair<WorkerId, int64_t>, std::pair<HostBuffer, RowSet>>
      staged_;                                        // By worker and lease.
  std::vector<std::pair<WorkerId, v1::Pull>> pulls_;  // That have to wait.
  bool full_ = false;
  bool diverged_ = false;
};

inline absl::Status OrderDoesNotFit() {
  return absl::InternalError("an order of shard 0 does not fit this shard");
}

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/checkpoint/store.h"
#include "server/shard/parameter_store.h"
#include "server/shard/pull_queue.h"
#include "server/shard/worker_table.h"
#include "server/table/table_saver.h"

namespace accrual {

// One server's part of the model. It decides nothing: it stages what workers push, carries out the
// leader's orders, and reports back, whether the leader is in this process or in another. A standby
// has one too, which is given each update's gradient.
class Shard {
 public:
  // Whatever keeps a copy of the shard. It sees only updates that are held.
  class Copy {
   public:
    virtual ~Copy() = default;

    virtual void OnHeld(const std::deque<Contribution>& due) = 0;
    // While this is true, the shard does not report its held updates. See ReportHeld.
    virtual bool behind() const = 0;
    // These two are called afterwards.
    virtual void OnCommit(const v1::Commit& commit) = 0;
    virtual void OnResume(const v1::Order::Start& start) = 0;
  };

  // A standby's shard has none of these.
  struct Context {
    WorkerTable* workers = nullptr;
    const ShardStore* store = nullptr;
    std::function<void(v1::Report)> report = [](const v1::Report&) {};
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

  // `runtime` must outlive it.
  Shard(v1::Order::Start start, v1::Shard range, State state, const Runtime& runtime);

  // What these refer to must live until they are next called. `copy` may be null.
  void Bind(Context context) { context_ = std::move(context); }
  void SetCopy(Copy* copy) { copy_ = copy; }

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
  // Reports the held updates, unless it has done so or the copy is behind.
  void ReportHeld();
  // Those reports; none if it holds no update.
  std::vector<v1::Report> HeldReports();
  // While this is on, held updates go to no copy, and are not reported.
  void Withhold(bool on);
  // For a standby: these are due, and wait for a commit.
  void Hold(std::deque<Contribution> due) { aggregator_.due() = std::move(due); }

  // Empty once the weights have diverged.
  std::optional<v1::Memory> memory() const;
  // Begins the next incarnation, from memory. Fails with kDataLoss if it cannot reach that state.
  absl::Status Resume(const v1::Order::Start& start);

  // That of the present incarnation.
  const v1::Order::Start& start() const { return start_; }
  const v1::Shard& range() const { return range_; }
  const ParameterStore& parameters() const { return parameters_; }
  TableStore& tables() { return *tables_; }
  const v1::Position& position() const { return parameters_.position(); }
  // Whether updates are waiting for a commit.
  bool update_due() const { return updates_due() > 0; }
  size_t updates_due() const { return aggregator_.due().size(); }
  // Whether the weights include all that was added.
  bool settled() const { return aggregator_.empty(); }
  // Whether no shard will apply another update before all of them hold it.
  bool holds_all() const { return holds_all_; }

 private:
  bool ScaleTrained(float factor, const HostBuffer& part);
  void Report(const HostBuffer& buffer) const;
  void Serve(const v1::Order::Serve& serve);
  absl::Status Settle(const v1::Order::Settle& settle);
  absl::Status Commit(const v1::Commit& commit);
  void Update(const v1::Commit& commit);
  absl::Status Apply(Contribution& gradient, double norm);
  void AnswerPulls();
  absl::Status ReportRows(const v1::Order::ReadRows& wanted) const;
  void Save();

  const v1::Job job_;
  v1::Order::Start start_;
  const v1::Shard range_;
  const Runtime& runtime_;
  Context context_;
  Copy* copy_ = nullptr;
  const Plan plan_;
  ThreadPool threads_;
  Aggregator aggregator_;
  ParameterStore parameters_;
  const std::unique_ptr<TableStore> tables_;
  TableSaver saver_;
  PullQueue pulls_;
  std::map<std::pair<WorkerId, int64_t>, std::pair<HostBuffer, RowSet>>
      staged_;  // By worker and lease.
  // These two are as in Memory.
  int64_t made_in_;
  v1::Commit commit_;
  bool holds_all_;
  bool withheld_ = false;
  bool uncopied_ = false;
  bool unreported_ = false;
  bool full_ = false;
  bool diverged_ = false;
};

// Whether a shard can be brought from the first state to the second.
bool Reaches(const v1::Memory& own, const v1::Memory& target);

inline absl::Status OrderDoesNotFit() {
  return absl::InternalError("an order of shard 0 does not fit this shard");
}

}  // namespace accrual

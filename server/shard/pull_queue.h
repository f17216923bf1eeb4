#pragma once

#include <absl/status/status.h>

#include <utility>
#include <vector>

#include "server/shard/worker_table.h"
#include "server/table/table_store.h"

namespace accrual {

// The workers' pulls of rows that a shard has yet to answer. One can overtake the leader's order
// for its version.
class PullQueue {
 public:
  // `tables` must outlive it.
  explicit PullQueue(TableStore& tables) : tables_(tables) {}

  // An error is the worker's fault.
  absl::Status Add(WorkerId worker, v1::Pull pull);
  // Answers those for versions up to the tables' own.
  void Answer(int64_t version, WorkerTable& workers);
  void Clear() { pulls_.clear(); }
  bool empty() const { return pulls_.empty(); }

 private:
  TableStore& tables_;
  std::vector<std::pair<WorkerId, v1::Pull>> pulls_;
};

}  // namespace accrual

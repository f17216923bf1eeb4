#pragma once

#include <absl/status/status.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <vector>

#include "common/net/connection.h"
#include "common/tensor/rows.h"

namespace accrual {

// Fetches rows from the shards, all at once. Thread-safe.
class RowPuller {
 public:
  // `connections` are by shard, and must outlive it.
  RowPuller(const v1::Graph& graph, std::vector<Connection*> connections);

  // As LeaseRunner's `pull`.
  absl::Status Pull(const v1::Lease& lease, RowSet& rows);
  // For the thread that reads a shard's stream.
  absl::Status Take(Connection& from, const v1::Pulled& pulled);
  // Fails all pulls, now and later.
  void Abandon();

 private:
  std::vector<size_t> dims_;  // By table.
  const std::vector<Connection*> connections_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  int64_t next_id_ = 0;
  // By the id of a pull that is not answered: where its values go.
  std::map<int64_t, std::vector<HostBuffer>> places_;
  bool abandoned_ = false;
};

}  // namespace accrual

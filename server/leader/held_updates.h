#pragma once

#include <absl/status/status.h>

#include <set>
#include <vector>

#include "proto/shard.pb.h"

namespace accrual {

// Gathers the shards' reports that they hold the due updates, and makes the commit of them.
class HeldUpdates {
 public:
  HeldUpdates(const v1::Order::Start& start, const std::vector<v1::Shard>& ranges);

  // `updates` is how many shard 0 holds. An error is that shard's fault.
  absl::Status Add(int shard, const v1::Report::Held& held, size_t updates);
  bool complete() const { return holding_.size() == squares_.size(); }
  // Requires that it is complete, and starts over.
  v1::Commit Take(size_t updates);

 private:
  double Norm(size_t update) const;

  std::set<int> holding_;
  // These three are by shard. An update's squares are those of its blocks, and then of its tables'
  // buckets. A job that does not clip has none.
  std::vector<size_t> block_counts_;
  std::vector<size_t> square_counts_;
  std::vector<std::vector<double>> squares_;
};

}  // namespace accrual

#pragma once

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "client/trainer.h"
#include "common/base/thread_pool.h"
#include "common/tensor/sum_tree.h"
#include "proto/agent.pb.h"

namespace accrual {

// Makes a lease's result of the answers to its assignments, in any order. Thread-safe.
class LeaseSum {
 public:
  using Ranges = std::vector<std::pair<int64_t, int64_t>>;

  // `trained` is from TrainedRanges, and must outlive it.
  LeaseSum(v1::Lease lease, const Ranges& trained);

  const v1::Lease& lease() const { return lease_; }
  int parts() const { return static_cast<int>(trailers_.size()); }

  struct Gradient {
    HostBuffer dense;  // Empty unless the lease trains.
    RowSet rows = {};  // Already multiplied by the answer's factor.
  };

  // If `announced`, buckets of the gradient may have left. Returns the result with the last answer.
  std::optional<LeaseResult> Add(int index, v1::ToAgent::Answer answer, Gradient gradient,
                                 bool announced, ThreadPool& threads);

 private:
  void CheckRows(v1::Trailer& trailer, RowSet& rows) const;
  void Scale(v1::Trailer& trailer, const HostBuffer& gradient, ThreadPool& threads) const;
  static bool ForEachPiece(const Ranges& ranges, ThreadPool& threads,
                           absl::FunctionRef<bool(int64_t, int64_t)> work);
  v1::Trailer Merged() const;

  const v1::Lease lease_;
  const Ranges& trained_;
  std::mutex mutex_;  // Guards the rest.
  std::vector<v1::Trailer> trailers_;
  int missing_;
  SumTree<Gradient> sum_;
};

}  // namespace accrual

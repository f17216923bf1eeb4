#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/thread_pool.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/rows.h"
#include "common/tensor/sum_tree.h"
#include "server/schedule/plan.h"
#include "server/shard/contribution.h"

namespace accrual {

// What one thread takes of a buffer at a time.
inline constexpr size_t kPieceElements = size_t{1} << 16;

// Turns contributions into the gradients of updates, by the job's update rule. Each contribution
// must come once, and in one order on all shards.
class Aggregator {
 public:
  // The references must outlive it.
  Aggregator(const Plan& plan, int parameters, ThreadPool& threads)
      : plan_(plan), parameters_(parameters), threads_(threads) {}

  // Requires that no update is due, and may make some.
  void Add(Contribution contribution);
  // The elements of `values` from `begin` on have come, for slots of the open round. Whatever all
  // slots have sent is added now, into a buffer of its own. That counts only if Add later gets
  // these very buffers, so a contribution that breaks off, or names the wrong slots, has no effect.
  void AddEarly(const v1::Slots& slots, const HostBuffer& values, size_t begin);
  // For when a push breaks off. Releases the buffers given to AddEarly, which may be given again.
  void RestartEarlySum();
  // Makes the additions that the due updates would have made in their own pass.
  void FinishSums();
  // Discards all that was added.
  void Clear();

  // The gradients of the updates that are due, in order.
  std::deque<Contribution>& due() { return due_; }
  const std::deque<Contribution>& due() const { return due_; }
  // Whether it holds nothing that was added.
  bool empty() const { return !round_ && waiting_.empty() && due_.empty(); }

 private:
  struct Round {
    SumTree<HostBuffer> sum;
    SumTree<RowSet> tables;
    std::set<int> unused;
    std::set<int> written;
    std::vector<double> weights;
    std::vector<v1::Cursor> cursors;
    bool overflow = false;
    int64_t rows = 0;
  };
  struct Partial {
    int count;
    HostBuffer values;
    size_t begin;
  };
  // The round's sum from `begin` on. Meanwhile, the tree's nodes are added only up to there.
  struct EarlySum {
    HostBuffer values = {};
    size_t begin = SIZE_MAX;
    // The additions that stopped short, in order, and where each did.
    std::vector<std::pair<size_t, Contribution>> skipped = {};
  };

  void AddToRound(Contribution contribution);
  void AddInSlotOrder(Contribution contribution);
  void AddUp(const Contribution& contribution, size_t begin, size_t end, float* sum);
  void ForEachPiece(size_t begin, size_t end, absl::FunctionRef<void(size_t, size_t)> work);
  void AdvanceEarlySum(int slots, size_t size);
  void DropEarlySum();

  const Plan& plan_;
  const int parameters_;
  ThreadPool& threads_;
  std::optional<Round> round_;
  std::map<int, Partial> partials_;  // By first slot.
  EarlySum early_;
  std::optional<BufferPool> early_buffers_;
  std::map<int, Contribution> waiting_;  // Without accrual: the round so far, by slot.
  std::deque<Contribution> due_;
};

}  // namespace accrual

#include "worker/team_plan.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "common/sum_tree.h"

namespace accrual {
namespace {

using Kind = Instruction::Kind;

// Where a subtree's sum will lie.
struct Place {
  int rank;
  int buffer;
  bool late;  // It takes a transfer to get there.
};

class Planner {
 public:
  explicit Planner(int team_size) : early_(team_size), late_(team_size), used_(team_size) {}

  Place Compute(int rank, int lease, int index) {
    int buffer = 0;
    while (used_[rank].contains(buffer)) ++buffer;
    used_[rank].insert(buffer);
    early_[rank].push_back({Kind::kCompute, buffer, index, lease});
    return {rank, buffer, false};
  }

  void Add(Place& left, Place right) {
    if (left.rank != right.rank) {
      late_[right.rank].push_back({Kind::kSend, right.buffer, left.rank, 0, meetings_});
      late_[left.rank].push_back({Kind::kReceive, kInbox, right.rank, 0, meetings_++});
      right = {left.rank, kInbox, true};
    }
    left.late |= right.late;
    Finish(left, {Kind::kAdd, left.buffer, right.buffer}, right.buffer);
  }

  void Push(const Place& sum, int lease) {
    Finish(sum, {Kind::kPush, sum.buffer, 0, lease}, sum.buffer);
  }

  TeamPlan Join() && {
    for (size_t rank = 0; rank < early_.size(); ++rank) {
      const int inbox = used_[rank].empty() ? 0 : *used_[rank].rbegin() + 1;
      for (Instruction instruction : late_[rank]) {
        if (instruction.buffer == kInbox) instruction.buffer = inbox;
        if (instruction.kind == Kind::kAdd && instruction.other == kInbox)
          instruction.other = inbox;
        early_[rank].push_back(instruction);
      }
    }
    return {std::move(early_), meetings_};
  }

 private:
  // Stands for a buffer that is free during the transfers, which is known only at the end.
  static constexpr int kInbox = -1;

  void Finish(const Place& place, const Instruction& instruction, int freed) {
    (place.late ? late_ : early_)[place.rank].push_back(instruction);
    if (!place.late) used_[place.rank].erase(freed);
  }

  std::vector<std::vector<Instruction>> early_;
  std::vector<std::vector<Instruction>> late_;
  std::vector<std::set<int>> used_;
  int meetings_ = 1;
};

}  // namespace

TeamPlan PlanTeam(const std::vector<int>& lease_sizes, const std::vector<int>& ranks,
                  int team_size) {
  const size_t total = std::accumulate(lease_sizes.begin(), lease_sizes.end(), size_t{0});
  const size_t takers = std::min(total, ranks.size());
  Planner planner(team_size);
  size_t position = 0;
  for (int lease = 0; std::cmp_less(lease, lease_sizes.size()); ++lease) {
    SumTree<Place> tree(lease_sizes[lease]);
    for (int index = 0; index < lease_sizes[lease]; ++index) {
      tree.Add(index, 1, planner.Compute(ranks[position++ * takers / total], lease, index),
               [&](Place& left, const Place& right) { planner.Add(left, right); });
    }
    planner.Push(tree.TakeSum(), lease);
  }
  return std::move(planner).Join();
}

}  // namespace accrual

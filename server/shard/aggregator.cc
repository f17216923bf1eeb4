#include "server/shard/aggregator.h"

#include <algorithm>

#include "kernels/cpu/vector_math.h"

namespace accrual {

void Aggregator::Add(Contribution contribution) {
  std::vector<double>& weights = contribution.weights;
  for (int i = static_cast<int>(weights.size()); i < contribution.count; ++i) {
    weights.push_back(
        static_cast<double>(plan_.ExamplesOf(contribution.round, contribution.first + i)));
  }
  if (std::ranges::max(weights) == 0) {
    for (int i = 0; i < parameters_; ++i) contribution.unused.insert(i);
  }
  const v1::Training& training = plan_.job().training();
  if (training.consistency() == v1::Training::ASP) return due_.push_back(std::move(contribution));
  if (training.accrue()) return AddToRound(std::move(contribution));
  AddInSlotOrder(std::move(contribution));
}

void Aggregator::AddToRound(Contribution contribution) {
  const auto partial = partials_.extract(contribution.first);
  if (!partial || partial.mapped().values.data() != contribution.values.data() ||
      partial.mapped().count != contribution.count) {
    DropEarlySum();
  }
  const int slots = plan_.SlotsIn(contribution.round);
  if (!round_) {
    round_ = {SumTree<HostBuffer>(slots), SumTree<RowSet>(slots),
              contribution.unused,        {},
              std::vector<double>(slots), std::vector<v1::Cursor>(plan_.stream() ? slots : 0)};
  }
  Round& round = *round_;
  round.overflow |= contribution.overflow;
  round.rows += contribution.rows;
  if (plan_.stream())
    std::ranges::copy(contribution.cursors, round.cursors.begin() + contribution.first);
  std::erase_if(round.unused, [&](int index) { return !contribution.unused.contains(index); });
  round.written.merge(contribution.written);
  std::ranges::copy(contribution.weights, round.weights.begin() + contribution.first);
  round.tables.Add(contribution.first, contribution.count, std::exchange(contribution.tables, {}),
                   AddRows);
  // One sibling at each level is added into the new contribution. Addition commutes, so the bits
  // are the same whichever came first.
  round.sum.Add(
      contribution.first, contribution.count, contribution.values,
      [&](HostBuffer& left, const HostBuffer& right) {
        contribution.addends.push_back(left.data() == contribution.values.data() ? right : left);
        left = contribution.values;
      });
  const size_t end = std::min(early_.begin, contribution.values.size());
  if (!round.sum.complete()) {
    AddUp(contribution, 0, end, contribution.values.data());
    if (early_.values) early_.skipped.emplace_back(end, std::move(contribution));
    return;
  }
  // The update makes the last additions in its own pass, unless it needs the whole sum first.
  const v1::Optimizer& optimizer = plan_.job().optimizer();
  if (early_.values || optimizer.has_clip_norm() || optimizer.type() == v1::Optimizer::MUON) {
    const HostBuffer sum = early_.values ? early_.values : contribution.values;
    AddUp(contribution, 0, end, sum.data());
    contribution.values = sum;
    contribution.addends.clear();
  }
  contribution.first = 0;
  contribution.count = slots;
  contribution.unused = std::move(round.unused);
  contribution.written = std::move(round.written);
  contribution.weights = std::move(round.weights);
  contribution.cursors = std::move(round.cursors);
  contribution.rows = round.rows;
  contribution.tables = round.tables.TakeSum();
  contribution.overflow = round.overflow;
  for (int i = 0; round.overflow && i < parameters_; ++i) contribution.unused.insert(i);
  due_.push_back(std::move(contribution));
  round_.reset();
  partials_.clear();
  early_ = {};
}

// No update runs until the round is complete, so a repeated slot sees the same weights.
void Aggregator::AddInSlotOrder(Contribution contribution) {
  const size_t slots = plan_.SlotsIn(contribution.round);
  const int slot = contribution.first;
  waiting_[slot] = std::move(contribution);
  if (waiting_.size() < slots) return;
  for (auto& entry : std::exchange(waiting_, {})) due_.push_back(std::move(entry.second));
}

void Aggregator::AddUp(const Contribution& contribution, size_t begin, size_t end, float* sum) {
  if (contribution.addends.empty()) return;
  ForEachPiece(begin, end, [&](size_t from, size_t to) {
    for (size_t i = from; i < to; i += kBlockElements) {
      contribution.SumBlock(i, std::min(kBlockElements, to - i), sum + i);
    }
  });
}

void Aggregator::ForEachPiece(size_t begin, size_t end,
                              absl::FunctionRef<void(size_t, size_t)> work) {
  threads_.Run((end - begin + kPieceElements - 1) / kPieceElements, [&](size_t index) {
    const size_t from = begin + index * kPieceElements;
    work(from, std::min(from + kPieceElements, end));
  });
}

void Aggregator::AddEarly(const v1::Slots& slots, const HostBuffer& values, size_t begin) {
  const v1::Training& training = plan_.job().training();
  const int leaves = plan_.SlotsIn(slots.round());
  if (training.consistency() != v1::Training::BSP || !training.accrue() ||
      !IsTreeNode(slots.first(), slots.count(), leaves)) {
    return;
  }
  Partial& partial =
      partials_.try_emplace(slots.first(), slots.count(), values, begin).first->second;
  if (partial.values.data() != values.data()) return;  // A repeat of the same work.
  partial.begin = begin;
  AdvanceEarlySum(leaves, values.size());
}

void Aggregator::RestartEarlySum() {
  DropEarlySum();
  partials_.clear();
}

void Aggregator::FinishSums() {
  for (Contribution& gradient : due_) {
    AddUp(gradient, 0, gradient.values.size(), gradient.values.data());
    gradient.addends.clear();
  }
}

void Aggregator::Clear() {
  round_.reset();
  partials_.clear();
  early_ = {};
  waiting_.clear();
  due_.clear();
}

void Aggregator::AdvanceEarlySum(int slots, size_t size) {
  // The sum as a list of additions. Each names two terms, and its result is the next term.
  std::vector<const float*> terms;
  std::vector<std::pair<size_t, size_t>> additions;
  SumTree<size_t> tree(slots);
  const auto add_term = [&](int first, int count, const HostBuffer& values) {
    slots -= count;
    terms.push_back(values.data());
    tree.Add(first, count, terms.size() - 1, [&](size_t& left, size_t right) {
      additions.emplace_back(std::exchange(left, terms.size()), right);
      terms.push_back(nullptr);
    });
  };
  if (round_) round_->sum.ForEachHeld(add_term);
  size_t begin = 0;
  for (const auto& [first, partial] : partials_) {
    add_term(first, partial.count, partial.values);
    begin = std::max(begin, partial.begin);
  }
  // Each slot must be there exactly once. A single addition is left to the update's own pass.
  const size_t end = std::min(early_.begin, size);
  if (slots != 0 || !tree.complete() || additions.size() < (early_.values ? 1 : 2) || begin >= end)
    return;

  if (!early_buffers_) early_buffers_.emplace(size);
  if (!early_.values) early_.values = early_buffers_->Acquire();
  early_.begin = begin;
  ForEachPiece(begin, end, [&](size_t from, size_t to) {
    const HostBuffer scratch = HostBuffer::Allocate(terms.size() * kBlockElements);
    for (size_t i = from; i < to; i += kBlockElements) {
      const auto block = [&](size_t term) {
        return terms[term] != nullptr ? terms[term] + i : scratch.data() + term * kBlockElements;
      };
      for (size_t term = 0, next = 0; term < terms.size(); ++term) {
        if (terms[term] != nullptr) continue;
        const auto [left, right] = additions[next++];
        float* sum = next == additions.size() ? early_.values.data() + i
                                              : scratch.data() + term * kBlockElements;
        AddFloats(block(left), 1, block(right), sum, std::min(kBlockElements, to - i));
      }
    }
  });
}

void Aggregator::DropEarlySum() {
  for (const auto& [end, addition] : std::exchange(early_, {}).skipped) {
    AddUp(addition, end, addition.values.size(), addition.values.data());
  }
}

}  // namespace accrual

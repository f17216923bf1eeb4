#include "server/leader/held_updates.h"

#include <cmath>
#include <span>

#include "common/tensor/rows.h"
#include "server/schedule/shard_layout.h"
#include "server/shard/worker_table.h"

namespace accrual {

HeldUpdates::HeldUpdates(const v1::Order::Start& start, const std::vector<v1::Shard>& ranges)
    : block_counts_(ranges.size()), square_counts_(ranges.size()), squares_(ranges.size()) {
  if (!start.job().optimizer().has_clip_norm()) return;
  for (const v1::Shard& range : ranges) {
    const size_t blocks = BlockCount(SegmentsOf(start.job().optimizer(), start.graph(), range));
    const Buckets buckets = Buckets().Part(range.index(), range.count());
    block_counts_[range.index()] = blocks;
    square_counts_[range.index()] =
        blocks + (start.graph().tables().empty() ? 0 : buckets.end - buckets.begin);
  }
}

absl::Status HeldUpdates::Add(int shard, const v1::Report::Held& held, size_t updates) {
  std::vector<double>& squares = squares_[shard];
  squares.insert(squares.end(), held.squares().begin(), held.squares().end());
  if (held.more() || (updates > 0 && squares.size() == updates * square_counts_[shard] &&
                      holding_.insert(shard).second)) {
    return absl::OkStatus();
  }
  return Violation("it holds other updates than shard 0");
}

v1::Commit HeldUpdates::Take(size_t updates) {
  v1::Commit commit;
  for (size_t update = 0; update < updates; ++update) commit.add_norms(Norm(update));
  holding_.clear();
  for (std::vector<double>& squares : squares_) squares.clear();
  return commit;
}

double HeldUpdates::Norm(size_t update) const {
  const auto squares_of = [&](size_t shard) {
    return std::span(squares_[shard])
        .subspan(update * square_counts_[shard], square_counts_[shard]);
  };
  double sum = 0;
  for (size_t shard = 0; shard < squares_.size(); ++shard) {
    for (const double block : squares_of(shard).first(block_counts_[shard])) sum += block;
  }
  for (size_t shard = 0; shard < squares_.size(); ++shard) {
    for (const double bucket : squares_of(shard).subspan(block_counts_[shard])) sum += bucket;
  }
  return std::sqrt(sum);
}

}  // namespace accrual

#include "server/leader/shard_group.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "server/schedule/shard_layout.h"

namespace accrual {

ShardGroup::ShardGroup(const Followers& followers, std::vector<v1::Shard> ranges,
                       const v1::Order::Start& start, Shard::State state, Shard::Context context)
    : followers_(followers),
      ranges_(std::move(ranges)),
      own_(start, ranges_.front(), std::move(state), std::move(context)),
      squares_(ranges_.size()) {
  for (const v1::Shard& range : ranges_) {
    block_counts_.push_back(BlockCount(SegmentsOf(start.job().optimizer(), start.graph(), range)));
    const Buckets buckets = Buckets().Part(range.index(), range.count());
    square_counts_.push_back(block_counts_.back() +
                             (start.graph().tables().empty() ? 0 : buckets.end - buckets.begin));
  }
}

void ShardGroup::Order(int shard, const v1::Order& order) {
  if (shard > 0) return followers_.Order(shard, order);
  ABSL_CHECK_OK(own_.Execute(order));
}

void ShardGroup::OrderAll(const v1::Order& order) {
  for (int shard = size(); shard-- > 0;) Order(shard, order);
}

void ShardGroup::OnSquares(int shard, const v1::Report::Squares& squares) {
  squares_[shard].insert(squares_[shard].end(), squares.sums().begin(), squares.sums().end());
}

void ShardGroup::SendNorms() {
  while (std::ranges::equal(squares_, square_counts_, {}, &std::vector<double>::size) &&
         own_.update_due()) {
    double sum = 0;
    for (size_t shard = 0; shard < squares_.size(); ++shard) {
      for (const double block : std::span(squares_[shard]).first(block_counts_[shard]))
        sum += block;
    }
    for (size_t shard = 0; shard < squares_.size(); ++shard) {
      for (const double bucket : std::span(squares_[shard]).subspan(block_counts_[shard]))
        sum += bucket;
      squares_[shard].clear();
    }
    v1::Order order;
    order.set_norm(std::sqrt(sum));
    OrderAll(order);
  }
}

std::optional<HostBuffer> ShardGroup::Gather(std::optional<int> buffer) {
  if (size() == 1) {  // Spares a copy of the model.
    return buffer ? own_.parameters().Buffers()[*buffer] : own_.parameters().served().weights;
  }
  if (!gathered_) {
    gathered_ = HostBuffer::Allocate(ranges_.back().end());
    for (const v1::Shard& range : ranges_)
      assemblers_.emplace_back(gathered_.Slice(range.begin(), range.end()));
    v1::Order order;
    buffer ? order.set_gather_buffer(*buffer) : order.set_gather(served_version());
    OrderAll(order);
  }
  if (!std::ranges::all_of(assemblers_, &ChunkAssembler::complete)) return std::nullopt;
  assemblers_.clear();
  return std::exchange(gathered_, {});
}

absl::Status ShardGroup::OnWeights(int shard, const v1::Chunk& chunk) {
  if (!gathered_) return absl::FailedPreconditionError("it sent weights unasked");
  return assemblers_[shard].Add(chunk).status();
}

}  // namespace accrual

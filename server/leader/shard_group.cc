#include "server/leader/shard_group.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <cmath>

#include "server/schedule/shard_layout.h"

namespace accrual {

ShardGroup::ShardGroup(const Followers& followers, std::vector<v1::Shard> ranges,
                       const v1::Order::Start& start, std::vector<HostBuffer> buffers,
                       Shard::Context context)
    : followers_(followers),
      ranges_(std::move(ranges)),
      own_(start, ranges_.front(), std::move(buffers), std::move(context)),
      squares_(ranges_.size()) {
  for (const v1::Shard& range : ranges_) {
    block_counts_.push_back(BlockCount(SegmentsOf(start.job().optimizer(), start.graph(), range)));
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
  while (std::ranges::equal(squares_, block_counts_, {}, &std::vector<double>::size) &&
         own_.update_due()) {
    double sum = 0;
    for (std::vector<double>& blocks : squares_) {
      for (const double block : std::exchange(blocks, {})) sum += block;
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

#include "server/leader/shard_group.h"

#include <absl/log/absl_check.h>

#include <algorithm>

namespace accrual {

ShardGroup::ShardGroup(const Followers& followers, std::vector<v1::Shard> ranges, Shard& own)
    : followers_(followers),
      ranges_(std::move(ranges)),
      own_(own),
      holds_all_(own.holds_all()),
      held_(own.start(), ranges_) {}

void ShardGroup::Order(int shard, const v1::Order& order) {
  if (shard > 0) return followers_.Order(shard, order);
  ABSL_CHECK_OK(own_.Execute(order));
}

void ShardGroup::OrderAll(const v1::Order& order) {
  for (int shard = size(); shard-- > 0;) Order(shard, order);
}

void ShardGroup::HoldAll() {
  if (std::exchange(holds_all_, true) || size() > 1 || own_.update_due()) return;
  // Followers may still lag, and so several shards learn it with their next update.
  v1::Order order;
  order.mutable_commit()->set_lasting(true);
  Order(0, order);
}

void ShardGroup::Commit() {
  if (!held_.complete()) return;
  v1::Order order;
  *order.mutable_commit() = held_.Take(own_.updates_due());
  order.mutable_commit()->set_lasting(holds_all_);
  OrderAll(order);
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

#include "server/sharded_model.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/status.h"
#include "server/layout.h"

namespace accrual {

ShardedModel::ShardedModel(const Plan& plan, const v1::Graph& graph, std::vector<v1::Shard> shards,
                           const Followers& followers, v1::Position position,
                           std::vector<Floats> buffers)
    : shards_(std::move(shards)),
      followers_(followers),
      accrual_(plan, graph, shards_.front(), std::move(position), std::move(buffers)),
      squares_(shards_.size()) {
  for (const v1::Shard& shard : shards_) {
    block_counts_.push_back(BlockCount(SegmentsOf(plan.job().optimizer(), graph, shard)));
  }
}

void ShardedModel::Add(const Grant& grant, Arrival arrival) {
  v1::Order::Settle settle;
  settle.set_add(true);
  settle.set_round(grant.round);
  settle.set_first(grant.first);
  settle.set_count(grant.count);
  settle.set_version(grant.version);
  *settle.mutable_unused() = arrival.trailer.unused();
  *settle.mutable_written() = arrival.trailer.written();
  *settle.mutable_weights() = arrival.trailer.weights();
  Settle(arrival, settle);
  accrual_.Add(Contribution::Of(settle, std::move(arrival.part)));
}

void ShardedModel::Discard(const Arrival& arrival) const { Settle(arrival, {}); }

void ShardedModel::Settle(const Arrival& arrival, v1::Order::Settle settle) const {
  settle.set_worker(arrival.worker);
  settle.set_lease(arrival.lease);
  v1::Order order;
  *order.mutable_settle() = std::move(settle);
  for (const int shard : arrival.shards) {
    if (shard > 0) followers_.Order(shard, order);
  }
}

absl::Status ShardedModel::Update() {
  while (accrual_.update_due()) {
    const std::optional<double> norm = accrual_.clips() ? TakeNorm() : 0;
    if (!norm) break;
    RETURN_IF_ERROR(accrual_.Update(*norm));
  }
  return absl::OkStatus();
}

std::optional<double> ShardedModel::TakeNorm() {
  if (squares_[0].empty()) squares_[0] = accrual_.Squares();
  if (!std::ranges::equal(squares_, block_counts_, {}, &std::vector<double>::size)) {
    return std::nullopt;
  }
  double sum = 0;
  for (std::vector<double>& blocks : squares_) {
    for (const double block : blocks) sum += block;
    blocks.clear();
  }
  v1::Order order;
  order.set_norm(std::sqrt(sum));
  followers_.OrderAll(order);
  return order.norm();
}

void ShardedModel::OnSquares(int shard, const v1::Report::Squares& squares) {
  squares_[shard].insert(squares_[shard].end(), squares.sums().begin(), squares.sums().end());
}

void ShardedModel::Pin(bool pin) {
  accrual_.Pin(pin);
  v1::Order order;
  order.set_pin(pin);
  followers_.OrderAll(order);
}

Floats ShardedModel::Serve(WorkerId worker, bool whole, bool uncompressed) const {
  v1::Order order;
  order.mutable_serve()->set_worker(worker);
  order.mutable_serve()->set_version(served_version());
  order.mutable_serve()->set_whole(whole);
  order.mutable_serve()->set_uncompressed(uncompressed);
  followers_.OrderAll(order);
  return accrual_.served().weights;
}

std::optional<Floats> ShardedModel::Gather() {
  if (shards_.size() == 1) return accrual_.served().weights;
  if (!gathered_) {
    gathered_ = Floats::Allocate(shards_.back().end());
    std::ranges::copy(accrual_.served().weights.span(), gathered_.data());
    for (const v1::Shard& shard : shards_ | std::views::drop(1)) {
      assemblers_.emplace_back(gathered_.Slice(shard.begin(), shard.end()));
    }
    v1::Order order;
    order.set_gather(served_version());
    followers_.OrderAll(order);
  }
  if (!std::ranges::all_of(assemblers_, &ChunkAssembler::complete)) return std::nullopt;
  assemblers_.clear();
  return std::exchange(gathered_, {});
}

absl::Status ShardedModel::OnWeights(int shard, const v1::Chunk& chunk) {
  if (!gathered_) return absl::FailedPreconditionError("it sent weights unasked");
  return assemblers_[shard - 1].Add(chunk).status();
}

}  // namespace accrual

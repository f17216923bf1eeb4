#include "client/row_puller.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/net/row_messages.h"

namespace accrual {

RowPuller::RowPuller(const v1::Graph& graph, std::vector<Connection*> connections)
    : connections_(std::move(connections)) {
  for (const v1::Table& table : graph.tables()) dims_.push_back(table.dim());
}

absl::Status RowPuller::Pull(const v1::Lease& lease, RowSet& rows) {
  for (auto& [table, list] : rows)
    list.values = HostBuffer::Allocate(list.ids.size() * dims_.at(table));
  std::vector<int64_t> asked;
  const auto shards = static_cast<int>(connections_.size());
  for (int shard = 0; shard < shards; ++shard) {
    ForEachRowMessage(rows, Buckets().Part(shard, shards),
                      [&](const std::vector<RowSlice>& slices) {
                        v1::ClientMessage message;
                        v1::Pull& pull = *message.mutable_pull();
                        std::vector<HostBuffer> places;
                        for (const RowSlice& slice : slices) {
                          if (slice.ids.empty()) continue;
                          *pull.add_rows() = slice.ToMessage(/*with_values=*/false);
                          places.push_back(slice.values);
                        }
                        if (places.empty()) return;
                        pull.set_version(lease.version());
                        pull.set_training(lease.kind() == v1::Lease::TRAIN);
                        const std::lock_guard lock(mutex_);
                        pull.set_id(asked.emplace_back(next_id_++));
                        places_[pull.id()] = std::move(places);
                        connections_[shard]->Send(std::move(message));
                      });
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return abandoned_ ||
           std::ranges::none_of(asked, [&](int64_t id) { return places_.contains(id); });
  });
  return abandoned_ ? absl::CancelledError("the rows never came") : absl::OkStatus();
}

absl::Status RowPuller::Take(Connection& from, const v1::Pulled& pulled) {
  HostBuffer lent;
  if (pulled.has_loan()) {
    ASSIGN_OR_RETURN(lent, from.shared_memory().Borrow(pulled.loan()));
  }
  const absl::Cord values = lent ? CordOf(lent) : pulled.values();
  std::unique_lock lock(mutex_);
  const auto found = places_.find(pulled.id());
  const std::vector<HostBuffer> places =
      found == places_.end() ? std::vector<HostBuffer>() : found->second;
  lock.unlock();
  size_t size = 0;
  for (const HostBuffer& place : places) size += place.bytes().size();
  if (places.empty() || size != values.size())
    return absl::InternalError("the server sent rows that were not asked for");
  absl::Cord::CharIterator bytes = values.char_begin();
  for (const HostBuffer& place : places) TakeFloats(bytes, place.span());
  lock.lock();
  places_.erase(pulled.id());
  changed_.notify_all();
  return absl::OkStatus();
}

void RowPuller::Abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
  changed_.notify_all();
}

}  // namespace accrual

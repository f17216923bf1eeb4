#pragma once

#include <absl/status/status.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/tensor/chunks.h"
#include "server/shard/shard.h"

namespace accrual {

// Shard 0's streams from the other shards.
class Followers {
 public:
  struct Member {
    std::shared_ptr<PeerStream> stream;
    v1::Report::Offer offer;
    bool started = false;
  };

  explicit Followers(int shards) : shards_(shards) {}

  int shards() const { return shards_; }
  bool complete() const { return std::ssize(members_) == shards_ - 1; }
  std::map<int, Member>& members() { return members_; }
  const std::map<int, Member>& members() const { return members_; }

  std::optional<int> IndexOf(const PeerStream* stream) const {
    for (const auto& [index, member] : members_) {
      if (member.stream.get() == stream) return index;
    }
    return std::nullopt;
  }

  void Order(int index, v1::Order order) const {
    v1::ServerMessage message;
    *message.mutable_order() = std::move(order);
    members_.at(index).stream->Send(std::move(message), {});
  }

  void Remove(int index, const absl::Status& reason) {
    if (const auto entry = members_.extract(index)) entry.mapped().stream->Close(reason);
  }

  void RemoveAll(const absl::Status& reason) {
    while (!members_.empty()) Remove(members_.begin()->first, reason);
  }

 private:
  const int shards_;
  std::map<int, Member> members_;  // By index, from 1.
};

// All shards, as the leader drives them. Each carries out its orders in turn, so it has a version
// by the time that it is asked for it. The leader's own does so at once, so the leader reads every
// shard's position from it.
class ShardGroup {
 public:
  // `followers` must outlive it. The other arguments are as Shard takes them, for shard 0.
  ShardGroup(const Followers& followers, std::vector<v1::Shard> ranges,
             const v1::Order::Start& start, Shard::State state, Shard::Context context);

  Shard& own() { return own_; }
  const Shard& own() const { return own_; }
  const std::vector<v1::Shard>& ranges() const { return ranges_; }
  int size() const { return followers_.shards(); }
  int64_t served_version() const { return own_.parameters().served().version; }

  void Order(int shard, const v1::Order& order);
  // The leader's own shard comes last, so that the others work in parallel with it.
  void OrderAll(const v1::Order& order);

  void OnSquares(int shard, const v1::Report::Squares& squares);
  // Orders the due updates whose squares are all here.
  void SendNorms();

  // Returns the whole served weights once they are here; the first call asks for them. Or, once
  // training has stopped, that one of ParameterStore::Buffers.
  std::optional<HostBuffer> Gather(std::optional<int> buffer = std::nullopt);
  absl::Status OnWeights(int shard, const v1::Chunk& chunk);

 private:
  const Followers& followers_;
  const std::vector<v1::Shard> ranges_;
  Shard own_;
  // These four are by shard.
  std::vector<size_t> block_counts_;
  std::vector<size_t> square_counts_;  // Those of the blocks, and then of the tables' buckets.
  std::vector<std::vector<double>> squares_;
  std::vector<ChunkAssembler> assemblers_;
  HostBuffer gathered_;
};

}  // namespace accrual

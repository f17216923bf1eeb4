#pragma once

#include <absl/status/status.h>

#include <optional>
#include <vector>

#include "common/tensor/chunks.h"
#include "server/leader/followers.h"
#include "server/leader/held_updates.h"
#include "server/shard/shard.h"

namespace accrual {

// All shards, as the leader drives them. Each carries out its orders in turn, so it has a version
// by the time that it is asked for it. The leader's own does so at once, so the leader reads every
// shard's position from it.
class ShardGroup {
 public:
  // The references must outlive it. `own` is shard 0.
  ShardGroup(const Followers& followers, std::vector<v1::Shard> ranges, Shard& own);

  Shard& own() { return own_; }
  const Shard& own() const { return own_; }
  const std::vector<v1::Shard>& ranges() const { return ranges_; }
  int size() const { return followers_.shards(); }
  int64_t served_version() const { return own_.parameters().served().version; }

  void Order(int shard, const v1::Order& order);
  // The leader's own shard comes last, so that the others work in parallel with it.
  void OrderAll(const v1::Order& order);

  // From now on, no shard applies an update before all shards and their standbys have it.
  void HoldAll();
  // Whether every update waits for Commit.
  bool holds() const { return holds_all_ || own_.parameters().clips(); }
  absl::Status OnHeld(int shard, const v1::Report::Held& held) {
    return held_.Add(shard, held, own_.updates_due());
  }
  // Has the due updates applied, if every shard holds them.
  void Commit();

  // Returns the whole served weights once they are here; the first call asks for them. Or, once
  // training has stopped, that one of ParameterStore::Buffers.
  std::optional<HostBuffer> Gather(std::optional<int> buffer = std::nullopt);
  absl::Status OnWeights(int shard, const v1::Chunk& chunk);

 private:
  const Followers& followers_;
  const std::vector<v1::Shard> ranges_;
  Shard& own_;
  bool holds_all_;
  HeldUpdates held_;
  std::vector<ChunkAssembler> assemblers_;  // By shard.
  HostBuffer gathered_;
};

}  // namespace accrual

// Finds the newest state that all shards can start from: in their memory, or in a checkpoint.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <set>
#include <vector>

#include "server/checkpoint/fault_log.h"
#include "server/checkpoint/store.h"
#include "server/leader/shard_group.h"

namespace accrual {

struct Recovery {
  CheckpointName name;
  // Shard 0's file, or the whole model if any shard has no file of its own.
  Checkpoint checkpoint;
  // The followers that load their own file.
  std::set<int> holders;
  // All that could have been chosen, from old to new, up to this one.
  std::vector<CheckpointId> kept;
};

// Above any that a shard has served in.
int64_t NextIncarnation(const v1::Holdings& own, const Followers& followers);

// Fails if a follower holds checkpoints, and so shard 0 has lost its own.
absl::Status CheckFollowersAreNew(const Followers& followers, const Disk& disk);

// The newest state that any shard has in memory, if all of them can reach it. Needs all followers.
std::optional<v1::Memory> CommonMemory(const v1::Memory& own, const Followers& followers);

// The state after the updates that shard 0 holds, if every shard holds them. A leader that was lost
// may have applied them, and served the result.
std::optional<v1::Memory> MemoryAfterHeld(Shard& own, const std::vector<v1::Shard>& ranges,
                                          const Followers& followers);

// A standby's record is as old as its last update. If its primary went on to a validation and a
// checkpoint of that state, `record` becomes the checkpoint's. Otherwise the takeover would remove
// lines of metrics.jsonl that a return to that checkpoint does not write again.
absl::Status CatchUpWithCheckpoint(const CheckpointStore& store, CheckpointId state,
                                   v1::Record& record);

// Those that Recover would choose from, from old to new.
absl::StatusOr<std::vector<CheckpointId>> UsableCheckpoints(ShardStore& store,
                                                            const Followers& followers,
                                                            const FaultLog& faults);

// A checkpoint is usable if each shard holds its file, or if shard 0 holds all files, of any number
// of shards. Needs all followers. Returns nothing if it has refused one that has no state, or
// another run's unless it may `overwrite` that. It takes a checkpoint that is void or was passed
// over only if there is no other.
absl::StatusOr<std::optional<Recovery>> Recover(ShardStore& shard_store, Followers& followers,
                                                const FaultLog& faults, bool overwrite);

v1::Order::Start StartOrder(const v1::Manifest& manifest);

// Has each follower start so, from its file or from buffers that it is sent.
// Returns shard 0's part.
Checkpoint Distribute(Recovery recovery, const v1::Order::Start& start,
                      const std::vector<v1::Shard>& shards, const Followers& followers);

}  // namespace accrual

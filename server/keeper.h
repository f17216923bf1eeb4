#pragma once

#include <absl/status/statusor.h>

#include "server/checkpoint_store.h"
#include "server/event.h"

namespace accrual {

// What one shard keeps on its disk: its checkpoint files, and the run and incarnation that it last
// served in. Other shards may share the folder.
class Keeper {
 public:
  // `surroundings` must outlive the keeper.
  Keeper(const Surroundings& surroundings, int shard, int shards);

  CheckpointStore& store() { return store_; }

  // A follower's files are only its own.
  absl::StatusOr<v1::Holdings> Holdings() const;
  // Synced before it returns, unless the disk fails, which is only reported.
  void Enter(uint64_t run, int64_t incarnation);

  // Both work in the background. Save ends in an event::Saved.
  void Save(Checkpoint checkpoint) const;
  void Prune(const v1::Order::Prune& order) const;

 private:
  std::string IncarnationFile() const;

  const Surroundings& surroundings_;
  const int shard_;
  const int shards_;
  CheckpointStore store_;
  uint64_t run_ = 0;
  int64_t incarnation_ = 0;
};

}  // namespace accrual

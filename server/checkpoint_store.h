#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>

#include "server/checkpoint_file.h"

namespace accrual {

using CheckpointNames = std::set<CheckpointName>;

// Reads the checkpoint files in one output folder. It reports one that is damaged, and from then
// on passes it over.
class CheckpointStore {
 public:
  explicit CheckpointStore(const Disk& disk) : disk_(disk) {}

  absl::StatusOr<CheckpointNames> ListAll() const;
  absl::StatusOr<CheckpointNames> ListUsable() const;
  // For a good file that does not fit shard 0's. Returns kDataLoss.
  absl::Status SetAsideAsForeign(const CheckpointName& name);

  // These two fail with kDataLoss if they have set a file aside.
  absl::StatusOr<Checkpoint> Load(const CheckpointName& name);
  // Joins all of a checkpoint's files, as if one shard had written it.
  absl::StatusOr<Checkpoint> LoadWhole(const CheckpointName& any);

  // The newest checkpoint whose files are all here and good.
  absl::StatusOr<Checkpoint> LoadNewestWhole();
  // Of the newest file of shard 0 whose manifest is good, if there is one.
  absl::StatusOr<std::optional<v1::Manifest>> NewestManifest() const;

  // Fails if the newest checkpoint has shards of which the folder holds no file at all. Going back
  // to an older one would then throw work away that only lies elsewhere.
  absl::Status CheckGathered() const;
  // The error for a folder with nothing to go on from.
  absl::Status NoneIsGood() const;

 private:
  void SetAside(const CheckpointName& name, const absl::Status& reason);

  const Disk& disk_;
  CheckpointNames set_aside_;
};

bool HasAllShards(const CheckpointNames& names, const CheckpointName& any);

}  // namespace accrual

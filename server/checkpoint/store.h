#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/checkpoint/file.h"
#include "server/event.h"

namespace accrual {

// In the output folder.
inline std::string LockFile(int shard) { return absl::StrCat(".lock.", shard); }

std::string IncarnationFile(int shard);

// Whether that shard has served from the folder, and so has written its files there.
bool HasServedFrom(const Disk& disk, int shard);

using CheckpointNames = std::set<CheckpointName>;

// Reads the checkpoint files in one output folder. It reports one that is damaged, and from then
// on skips it.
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

  // Fails if a shard wrote its files elsewhere, and the folder has neither of its two newest. Going
  // back to an older checkpoint would then throw work away.
  absl::Status CheckGathered() const;
  // The error for a folder with no usable checkpoint.
  absl::Status NoneIsGood() const;

 private:
  void SetAside(const CheckpointName& name, const absl::Status& reason);

  const Disk& disk_;
  CheckpointNames set_aside_;
};

bool HasAllShards(const CheckpointNames& names, const CheckpointName& any);

void WarnOfIncomplete(const CheckpointName& name);

// What one shard keeps on its disk: its checkpoint files, and the run and incarnation that it last
// served in. Other shards may share the folder.
class ShardStore {
 public:
  // `runtime` must outlive the store.
  ShardStore(const Runtime& runtime, int shard, int shards);
  ~ShardStore();

  CheckpointStore& files() { return files_; }
  const Runtime& runtime() const { return runtime_; }
  int64_t incarnation() const { return incarnation_; }

  // For a follower, it lists only that shard's files. It first waits for any uploads, and the
  // disk then shows what other shards have written.
  absl::StatusOr<v1::Holdings> Holdings() const;
  // Stored before it returns, with all that was written earlier, unless the disk fails, which is
  // only reported. Shard 0 gives `from` if the incarnation begins with a checkpoint.
  void Enter(uint64_t run, int64_t incarnation, std::optional<CheckpointId> from = {});
  // Whether the job has returned to an older checkpoint than that, of which a shard's file may have
  // been on its way. The metrics and the best model no longer fit it.
  bool PassedOver(const CheckpointId& id) const {
    return id > returned_to_ && id.incarnation < returned_in_;
  }

  // Both work in the background. Save ends in an event::Saved, once the file is stored.
  void Save(Checkpoint checkpoint) const;
  // Row files go once neither a checkpoint nor `in_use` names them.
  void Prune(const v1::Order::Prune& order, const RowFiles& in_use) const;

 private:
  struct Courier;

  const Runtime& runtime_;
  const int shard_;
  const int shards_;
  CheckpointStore files_;
  const std::shared_ptr<Courier> courier_;
  uint64_t run_ = 0;
  int64_t incarnation_ = 0;
  CheckpointId returned_to_;
  int64_t returned_in_ = 0;
};

}  // namespace accrual

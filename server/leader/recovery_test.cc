#include "server/leader/recovery.h"

#include "common/base/memory_disk.h"
#include "common/base/status.h"
#include "common/base/testing.h"

namespace accrual {
namespace {

Checkpoint OfShard0(CheckpointId id, int shards) {
  Checkpoint checkpoint{{}, {HostBuffer::Filled(3, 1)}};
  checkpoint.manifest.set_incarnation(id.incarnation);
  checkpoint.manifest.mutable_position()->set_version(id.version);
  checkpoint.manifest.mutable_shard()->set_count(shards);
  checkpoint.manifest.mutable_shard()->set_end(3);
  return checkpoint;
}

// Of a standby's record at that state, beside a checkpoint {2, 70} that has ended one epoch.
int64_t EpochsAfterCatchingUp(CheckpointId state, int64_t epochs) {
  MemoryDisk disk;
  Checkpoint checkpoint = OfShard0({2, 70}, /*shards=*/1);
  checkpoint.manifest.mutable_record()->set_epochs_ended(1);
  EXPECT_TRUE(WriteCheckpoint(disk, checkpoint).ok());
  v1::Record record;
  record.set_epochs_ended(epochs);
  EXPECT_TRUE(CatchUpWithCheckpoint(CheckpointStore(disk), state, record).ok());
  return record.epochs_ended();
}

TEST(RecoveryTest, AStandbyTakesOnlyALaterRecordOfItsOwnState) {
  EXPECT_EQ(EpochsAfterCatchingUp({2, 70}, 0), 1);
  EXPECT_EQ(EpochsAfterCatchingUp({2, 70}, 2), 2);
  EXPECT_EQ(EpochsAfterCatchingUp({2, 69}, 0), 0);
  EXPECT_EQ(EpochsAfterCatchingUp({3, 70}, 0), 0);
}

// Shard 0 has the checkpoint {1, 0}, and shard 1 has two later ones of that incarnation too.
absl::Status RecoverAfter(int64_t incarnation) {
  MemoryDisk disk;
  RETURN_IF_ERROR(WriteCheckpoint(disk, OfShard0({1, 0}, /*shards=*/2)));
  const Runtime runtime{.disk = disk, .clock = [] { return 0.0; }, .background = {}};
  ShardStore(runtime, 0, 2).Enter(7, incarnation);
  Followers followers(2);
  for (const int64_t version : {0, 4, 8}) {
    followers.members()[1].offer.mutable_holdings()->add_files(
        CheckpointName{{1, version}, 2, 1}.file());
  }
  ShardStore store(runtime, 0, 2);
  return Recover(store, followers, FaultLog(), /*overwrite=*/false).status();
}

TEST(RecoveryTest, FilesThatAFollowerDidNotPruneDoNotMakeShard0sFolderOld) {
  EXPECT_EQ(RecoverAfter(2), absl::OkStatus());
  EXPECT_THAT(RecoverAfter(1).message(), testing::HasSubstr("shard 0's folder only at 0"));
}

}  // namespace
}  // namespace accrual

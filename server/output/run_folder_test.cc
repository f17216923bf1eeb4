#include "server/output/run_folder.h"

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "server/checkpoint/file.h"
#include "server/output/summary.h"

namespace accrual {
namespace {

// Of a folder with only the checkpoint of update 0.
bool HoldsARunAfter(const absl::Status& outcome) {
  MemoryDisk disk;
  Checkpoint checkpoint{{}, {HostBuffer::Filled(3, 1)}};
  checkpoint.manifest.set_incarnation(1);
  checkpoint.manifest.mutable_shard()->set_count(1);
  checkpoint.manifest.mutable_shard()->set_end(3);
  EXPECT_TRUE(WriteCheckpoint(disk, checkpoint).ok());
  disk.files[std::string(kSummaryFile)] = Summary({}, {}, {}, {}, outcome).dump();
  return ValueOf(FindStoredRun(disk)).has_value();
}

TEST(RunFolderTest, ARunThatFailedAtOnceResumesOnlyIfItsWorkersWait) {
  EXPECT_TRUE(HoldsARunAfter(absl::UnavailableError("the disk is full")));
  EXPECT_FALSE(HoldsARunAfter(absl::AbortedError("it has diverged")));
}

}  // namespace
}  // namespace accrual

#include "server/checkpoint/store.h"

#include "common/base/memory_disk.h"
#include "common/base/testing.h"

namespace accrual {
namespace {

class ShardStoreTest : public testing::Test {
 protected:
  ShardStore Open() const { return {runtime_, 0, 2}; }

  MemoryDisk disk_;
  const Runtime runtime_{.disk = disk_, .clock = [] { return 0.0; }, .background = {}};
};

TEST_F(ShardStoreTest, RemembersWhatAReturnToACheckpointPassedOver) {
  Open().Enter(7, 2, CheckpointId{1, 10});
  Open().Enter(7, 3);  // From memory.
  const ShardStore store = Open();
  EXPECT_EQ(ValueOf(store.Holdings()).incarnation(), 3);
  EXPECT_TRUE(store.PassedOver({1, 12}));
  EXPECT_FALSE(store.PassedOver({1, 10}));
  EXPECT_FALSE(store.PassedOver({2, 12}));
}

TEST_F(ShardStoreTest, TakesAFileOfOneLine) {
  disk_.files[IncarnationFile(0)] = "4 ff\n";
  const ShardStore store = Open();
  EXPECT_EQ(ValueOf(store.Holdings()).incarnation(), 4);
  EXPECT_EQ(ValueOf(store.Holdings()).run(), 0xff);
  EXPECT_FALSE(store.PassedOver({1, 12}));
}

}  // namespace
}  // namespace accrual

#include "server/output/best_tables.h"

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

class BestTablesTest : public testing::Test {
 protected:
  BestTablesTest() {
    graph_.add_tables()->set_name("t");
    graph_.mutable_tables(0)->set_dim(1);
  }

  // Its one row holds the version.
  void Write(int version) {
    const RowSet rows = {{0, {{IdOfKey(7)}, HostBuffer::Filled(1, static_cast<float>(version))}}};
    ASSERT_TRUE(WriteTables(disk_, graph_, BestTables::AsideName(version), version, {}, rows).ok());
  }

  void Replace(BestTables& best, int version) {
    Write(version);
    ASSERT_TRUE(best.Replace(version).ok());
  }

  float Best() const {
    return ValueOf(ReadTables(disk_, graph_, kBestModelFile, {})).at(0).values.data()[0];
  }

  MemoryDisk disk_;
  v1::Graph graph_;
};

TEST_F(BestTablesTest, ARollbackReturnsToThoseThatTheCheckpointNames) {
  BestTables best(disk_, graph_, std::nullopt);
  Replace(best, 1);
  best.OnCheckpointBegun();
  best.OnCheckpointWritten();
  Replace(best, 2);
  Replace(best, 3);
  Write(4);
  EXPECT_EQ(Best(), 3);
  EXPECT_TRUE(BestTables(disk_, graph_, 1).Holds(1));
  EXPECT_EQ(Best(), 1);
  EXPECT_THAT(disk_.files, testing::SizeIs(2)) << "an index and a file";
}

TEST_F(BestTablesTest, TheyGoOnceACheckpointNamesOthers) {
  BestTables best(disk_, graph_, std::nullopt);
  for (const int version : {1, 2}) {
    Replace(best, version);
    best.OnCheckpointBegun();
    EXPECT_THAT(disk_.files, testing::SizeIs(2 * version));
    best.OnCheckpointWritten();
  }
  EXPECT_THAT(disk_.files, testing::SizeIs(2));
  EXPECT_FALSE(BestTables(disk_, graph_, 1).Holds(1));
}

}  // namespace
}  // namespace accrual

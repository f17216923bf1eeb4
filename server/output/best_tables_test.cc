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

  bool HoldsAfterRollback(int version) {
    record_.mutable_best();
    record_.set_best_version(version);
    return BestTables(disk_, graph_, NamedBests(record_, true), version).Holds(version);
  }

  v1::Record record_;
  NamedBests named_{record_, /*checkpointed=*/true};
  MemoryDisk disk_;
  v1::Graph graph_;
};

TEST_F(BestTablesTest, ARollbackReturnsToThoseThatTheCheckpointNames) {
  BestTables best(disk_, graph_, named_, std::nullopt);
  Replace(best, 1);
  named_.OnCheckpointBegun({.version = 1});
  named_.OnCheckpointWritten();
  best.RemoveUnnamed();
  Replace(best, 2);
  Replace(best, 3);
  Write(4);
  EXPECT_EQ(Best(), 3);
  EXPECT_TRUE(HoldsAfterRollback(1));
  EXPECT_EQ(Best(), 1);
  EXPECT_THAT(disk_.files, testing::SizeIs(2)) << "an index and a file";
}

TEST_F(BestTablesTest, TheyGoOnceACheckpointNamesOthers) {
  BestTables best(disk_, graph_, named_, std::nullopt);
  for (const int version : {1, 2}) {
    Replace(best, version);
    named_.OnCheckpointBegun({.version = version});
    EXPECT_THAT(disk_.files, testing::SizeIs(2 * version));
    named_.OnCheckpointWritten();
    best.RemoveUnnamed();
  }
  EXPECT_THAT(disk_.files, testing::SizeIs(2));
  EXPECT_FALSE(HoldsAfterRollback(1));
}

TEST_F(BestTablesTest, ACheckpointSparesThoseThatAreWrittenAgainAfterATakeover) {
  Write(1);
  NamedBests named(record_, /*checkpointed=*/false);
  BestTables best(disk_, graph_, named, std::nullopt);
  best.Reserve(1);
  Write(1);
  named.OnCheckpointWritten();
  best.RemoveUnnamed();
  ASSERT_TRUE(best.Replace(1).ok());
  EXPECT_EQ(Best(), 1);
}

}  // namespace
}  // namespace accrual

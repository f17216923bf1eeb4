#include "server/leader/clean_checkpoints.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

// Host 1 contributes from `first` on, and host 2 from 10 updates later.
v1::Record RecordFrom(int64_t first) {
  v1::Record record;
  for (const int host : {1, 2}) {
    v1::CleanCheckpoint newest;
    newest.set_version(first + int64_t{10} * (host - 1));
    NoteContribution(host, newest, record);
  }
  return record;
}

v1::Faults::Fault FaultOf(uint64_t host, const v1::Record& record) {
  return DescribeFault(record, {.name = "w", .host = host}, 1);
}

TEST(CleanCheckpointsTest, TheJobGoesBackNoFurtherThanItMust) {
  const v1::Record record = RecordFrom(0);
  EXPECT_EQ(FaultOf(2, record).clean().version(), 10);
  EXPECT_EQ(FaultOf(2, record).departure(), "");
  EXPECT_FALSE(FaultOf(3, record).has_clean()) << "it has never contributed";
  EXPECT_TRUE(FaultOf(0, record).has_clean()) << "it may be any host";
  EXPECT_EQ(FaultOf(0, record).clean().version(), 0);
}

TEST(CleanCheckpointsTest, WorkFromBeforeTheFirstCannotBeUndone) {
  for (const int host : {1, 2, 3})
    EXPECT_THAT(FaultOf(host, RecordFrom(50)).departure(), testing::HasSubstr("before update 50"));
}

}  // namespace
}  // namespace accrual

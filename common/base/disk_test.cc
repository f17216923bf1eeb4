#include "common/base/disk.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

TEST(DiskTest, OnlyOneDiskBeginsATerm) {
  const std::filesystem::path folder = TestFolder();
  const std::unique_ptr<Disk> first = OpenDisk(folder);
  const std::unique_ptr<Disk> second = OpenDisk(folder);
  EXPECT_TRUE(absl::IsNotFound(first->Get(TermFile(0, 1)).status()));
  ASSERT_OK(first->BeginTerm(0, 1, "first"));
  EXPECT_TRUE(absl::IsAlreadyExists(second->BeginTerm(0, 1, "second")));
  EXPECT_OK(first->BeginTerm(0, 1, "first"));
  EXPECT_EQ(ValueOf(second->Get(TermFile(0, 1))), "first");
  EXPECT_OK(first->Write("a/file", {"text"}));
}

TEST(DiskTest, AnEarlierTermChangesNothing) {
  const std::filesystem::path folder = TestFolder();
  const std::unique_ptr<Disk> old = OpenDisk(folder);
  const std::unique_ptr<Disk> other_shard = OpenDisk(folder);
  const std::unique_ptr<Disk> next = OpenDisk(folder);
  ASSERT_OK(other_shard->BeginTerm(1, 1, "other"));
  ASSERT_OK(old->BeginTerm(0, 1, "old"));
  ASSERT_OK(old->BeginTerm(0, 2, "old"));
  ASSERT_OK(old->Write("file", {"kept"}));
  ASSERT_OK(next->BeginTerm(0, 3, "next"));

  EXPECT_EQ(old->Write("file", {"stale"}), LockedOut(*old));
  EXPECT_EQ(old->Write("folder/new", {"stale"}), LockedOut(*old));
  EXPECT_EQ(old->WriteEnd("file", 0, "stale"), LockedOut(*old));
  EXPECT_EQ(old->Rename("file", "moved"), LockedOut(*old));
  EXPECT_EQ(old->Remove("file"), LockedOut(*old));
  // Nor does it get back in by repeating its claim.
  old->BeginTerm(0, 2, "old").IgnoreError();
  EXPECT_EQ(old->Remove("file"), LockedOut(*old));
  EXPECT_EQ(ValueOf(next->Read("file")).view, "kept");
  EXPECT_THAT(ValueOf(next->List("")), testing::UnorderedElementsAre("file", "terms"));
  EXPECT_OK(next->Write("file", {"new"}));
  EXPECT_OK(other_shard->Write("own", {"new"}));
}

TEST(DiskTest, AnErrorInATermNamesThePlainPath) {
  const std::unique_ptr<Disk> disk = OpenDisk(TestFolder());
  ASSERT_OK(disk->BeginTerm(0, 1, "text"));
  EXPECT_THAT(std::string(disk->Rename("missing", "other").message()),
              testing::StartsWith(disk->PathOf("missing") + ": "));
}

}  // namespace
}  // namespace accrual

#include "server/output/best_file.h"

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

class BestFileTest : public testing::Test {
 protected:
  BestFileTest() {
    graph_.set_size(1);
    graph_.add_parameters()->set_name("weight");
  }

  uint64_t Replace(BestFile& file, float weight) {
    EXPECT_OK(file.Replace(HostBuffer::Filled(1, weight)));
    return file.checksum();
  }
  uint64_t OnDisk() const { return Checksum(ValueOf(disk_.Read(kBestModelFile)).view); }
  size_t Kept() const { return ValueOf(disk_.List(kCheckpointFolder)).size(); }

  void BeginCheckpoint(BestFile& file) {
    named_.OnCheckpointBegun({file.checksum()});
    file.RemoveUnnamed();
  }
  void EndCheckpoint(BestFile& file) {
    named_.OnCheckpointWritten();
    file.RemoveUnnamed();
  }
  // Returns the checksum of the best file after that.
  uint64_t ResumeFrom(uint64_t checksum, bool checkpointed = true) {
    record_.set_best_checksum(checksum);
    return BestFile(disk_, graph_, NamedBests(record_, checkpointed), checksum).checksum();
  }

  v1::Record record_;
  NamedBests named_{record_, /*checkpointed=*/true};
  MemoryDisk disk_;
  v1::Graph graph_;
};

TEST_F(BestFileTest, ReturnsToEitherCheckpointThatAJobMayResumeFrom) {
  for (const bool second_was_written : {false, true}) {
    BestFile file(disk_, graph_, named_, 0);
    const uint64_t first = Replace(file, 1);
    BeginCheckpoint(file);
    EndCheckpoint(file);
    const uint64_t second = Replace(file, 2);
    BeginCheckpoint(file);
    Replace(file, 3);
    Replace(file, 4);

    const uint64_t named = second_was_written ? second : first;
    EXPECT_EQ(ResumeFrom(named), named);
    EXPECT_EQ(OnDisk(), named);
    EXPECT_EQ(Kept(), 0);
  }
}

TEST_F(BestFileTest, KeepsNoFileThatNoCheckpointNames) {
  BestFile file(disk_, graph_, named_, 0);
  for (int attempt = 0; attempt < 5; ++attempt) {
    Replace(file, static_cast<float>(attempt));
    BeginCheckpoint(file);
    if (attempt == 0) EndCheckpoint(file);
  }
  EXPECT_EQ(Kept(), 1);
  EndCheckpoint(file);
  EXPECT_EQ(Kept(), 0);
}

TEST_F(BestFileTest, ReturnsToThatOfAStandbyAndThenToThatOfACleanCheckpoint) {
  BestFile file(disk_, graph_, named_, 0);
  const uint64_t clean = Replace(file, 1);
  record_.add_clean()->set_best_checksum(clean);
  const uint64_t sent = Replace(file, 2);
  named_.OnSentToStandby({sent});
  const uint64_t checkpointed = Replace(file, 3);
  BeginCheckpoint(file);
  EndCheckpoint(file);
  EXPECT_EQ(ResumeFrom(sent, /*checkpointed=*/false), sent);
  EXPECT_EQ(ResumeFrom(checkpointed), checkpointed);
  EXPECT_EQ(ResumeFrom(clean), clean);
  EXPECT_EQ(OnDisk(), clean);
}

TEST_F(BestFileTest, AFileThatIsGoneHasNoChecksum) {
  BestFile file(disk_, graph_, named_, 0);
  const uint64_t named = Replace(file, 1);
  ASSERT_OK(disk_.Remove(kBestModelFile));
  EXPECT_EQ(ResumeFrom(named), 0);
}

}  // namespace
}  // namespace accrual

#include "server/bucket/bucket_disk.h"

#include <absl/strings/match.h>

#include <future>
#include <latch>

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "common/store/memory_store.h"
#include "server/checkpoint/store.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

constexpr std::string_view kCheckpoint = "checkpoints/0001-0000000005.0-of-1.ckpt";
constexpr std::string_view kRows = "checkpoints/0001-0000000005.0-of-1.ckpt.rows";

class BucketDiskTest : public testing::Test {
 protected:
  BucketDiskTest() {
    store_->before = [this](std::string_view method, std::string_view key) {
      std::function<void()> action;
      {
        const std::lock_guard lock(mutex_);
        if (method == trap_method_) action = std::exchange(trap_, nullptr);
      }
      if (action) action();
      if (down_) return absl::UnavailableError("the store does not answer");
      if (method == "DeleteVersion" && refuses_if_match_)
        return absl::InvalidArgumentError("NotImplemented");
      const std::lock_guard lock(mutex_);
      if (method == "CompleteUpload") uploads_.emplace_back(key.substr(4));
      return absl::OkStatus();
    };
  }

  std::unique_ptr<BucketDisk> Open(double timeout_seconds = 600) {
    return std::make_unique<BucketDisk>("s3://memory/run", RemoteFolder::Stores{store_, store_},
                                        "run/", BucketOptions{staging_, timeout_seconds});
  }

  // Runs the action within the next such request, before the store sees that.
  void Trap(std::string method, std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    trap_method_ = std::move(method);
    trap_ = std::move(action);
  }

  std::map<std::string, std::string> Stored() {
    std::map<std::string, std::string> files;
    for (const ObjectInfo& object : ValueOf(store_->List("run/", "")).objects) {
      if (!absl::StrContains(object.key, kTermsFolder))
        files[object.key.substr(4)] = ValueOf(store_->Get(object.key));
    }
    return files;
  }

  std::vector<std::string> TakeUploads() {
    const std::lock_guard lock(mutex_);
    return std::exchange(uploads_, {});
  }

  // Of term 1.
  std::filesystem::path KeepAModel() {
    const auto disk = Open(/*timeout_seconds=*/0);
    EXPECT_OK(disk->BeginTerm(0, 1, "first"));
    EXPECT_OK(disk->Refresh());
    down_ = true;
    EXPECT_OK(disk->Write(kModelFile, {"kept"}));
    std::filesystem::path kept = ValueOf(disk->KeepLocally());
    down_ = false;
    return kept;
  }

  int StagedFiles() const {
    return static_cast<int>(
        std::ranges::count_if(std::filesystem::recursive_directory_iterator(staging_),
                              [](const auto& entry) { return entry.is_regular_file(); }));
  }

  static std::string Text(const Disk& disk, std::string_view name) {
    return std::string(ValueOf(disk.Read(name)).view);
  }

  const std::shared_ptr<MemoryStore> store_ = std::make_shared<MemoryStore>();
  const std::filesystem::path staging_ = TestFolder();
  std::atomic<bool> down_ = false;
  std::atomic<bool> refuses_if_match_ = false;

 private:
  std::mutex mutex_;
  std::string trap_method_;
  std::function<void()> trap_;
  std::vector<std::string> uploads_;
};

TEST_F(BucketDiskTest, WorksThroughAnOutageAndThenUploadsInOrder) {
  ASSERT_OK(store_->Put("run/best-tables/index.json", "old", IfExists::kReplace));
  const auto disk = Open();
  ASSERT_TRUE(disk->Has("best-tables"));
  down_ = true;
  ASSERT_OK(disk->Rename("best-tables", "checkpoints/best-1-tables"));
  ASSERT_OK(disk->WriteEnd(kRows, 0, "ro"));
  ASSERT_OK(disk->WriteEnd(kRows, 2, "ws"));
  ASSERT_OK(disk->Sync(kRows));
  ASSERT_OK(disk->WriteEnd(kMetricsFile, 0, "one\n"));
  ASSERT_OK(disk->Write(kCheckpoint, {"mani", "fest"}));
  EXPECT_EQ(Text(*disk, kRows), "rows");
  EXPECT_THAT(ValueOf(disk->List("")), ElementsAre("checkpoints", "metrics.jsonl"));
  std::promise<absl::Status> stored;
  disk->WhenStored([&](absl::Status status) { stored.set_value(std::move(status)); });
  std::future<absl::Status> answer = stored.get_future();
  EXPECT_EQ(answer.wait_for(std::chrono::seconds(0)), std::future_status::timeout);

  down_ = false;
  ASSERT_OK(answer.get());
  EXPECT_THAT(TakeUploads(), ElementsAre("checkpoints/best-1-tables/index.json", kMetricsFile,
                                         kRows, kCheckpoint));
  EXPECT_THAT(Stored(), ElementsAre(Pair(kCheckpoint, "manifest"), Pair(kRows, "rows"),
                                    Pair("checkpoints/best-1-tables/index.json", "old"),
                                    Pair(kMetricsFile, "one\n")));
  EXPECT_EQ(StagedFiles(), 1);  // The metrics.
}

TEST_F(BucketDiskTest, AnOutageKeepsOnlyTheVersionsThatACheckpointNames) {
  const auto disk = Open();
  ASSERT_OK(disk->Refresh());
  down_ = true;
  ASSERT_OK(disk->Write(kJobFile, {"job"}));
  for (int version = 0; version < 50; ++version) {
    ASSERT_OK(disk->Write(kBestModelFile, {absl::StrCat(version)}));
    if (version == 20) ASSERT_OK(disk->Write(kCheckpoint, {"20"}));
  }
  EXPECT_EQ(StagedFiles(), 4);
  down_ = false;
  ASSERT_OK(AwaitStored(*disk));
  EXPECT_THAT(TakeUploads(), ElementsAre(kJobFile, kBestModelFile, kCheckpoint, kBestModelFile));
  EXPECT_EQ(Stored()["best.safetensors"], "49");
}

TEST_F(BucketDiskTest, FilesThatCameAndWentInAnOutageCostNoRequest) {
  const auto disk = Open();
  ASSERT_OK(disk->BeginTerm(0, 1, "mine"));
  ASSERT_OK(disk->Write("best/index.json", {"first"}));
  ASSERT_OK(disk->Refresh());
  down_ = true;
  ASSERT_OK(disk->Write(kJobFile, {"job"}));
  for (int version = 0; version < 50; ++version) {
    const std::string aside = absl::StrCat("best-", version);
    ASSERT_OK(disk->Write("next/index.json", {aside}));
    ASSERT_OK(disk->Rename("best", aside));
    ASSERT_OK(disk->Rename("next", "best"));
    ASSERT_OK(disk->Remove(aside + "/index.json"));
  }
  TakeUploads();
  down_ = false;
  ASSERT_OK(AwaitStored(*disk));
  EXPECT_LE(TakeUploads().size(), 3);
  EXPECT_THAT(Stored(), ElementsAre(Pair("best/index.json", "best-49"), Pair(kJobFile, "job")));
}

TEST_F(BucketDiskTest, RandomChangesEndAsOnALocalDisk) {
  auto random = [draws = uint64_t{0}]() mutable { return RandomBits(0, draws++); };
  const auto disk = Open();
  MemoryDisk model;
  ASSERT_OK(disk->BeginTerm(0, 1, "mine"));
  for (int step = 1; step <= 5000; ++step) {
    const std::string name = absl::StrCat("file", random() % 4);
    const std::string other = absl::StrCat("file", random() % 4);
    const std::string text = absl::StrCat(step);
    const size_t offset = random() % 8;
    const auto kind = random() % 4;
    for (Disk* each : std::initializer_list<Disk*>{disk.get(), &model}) {
      if (kind == 0) ASSERT_OK(each->Write(name, {text}));
      if (kind == 1) ASSERT_OK(each->WriteEnd(name, offset, text));
      if (kind == 2) ASSERT_OK(each->Remove(name));
      if (kind == 3 && name != other && each->Has(name)) ASSERT_OK(each->Rename(name, other));
    }
    if (step % 25 > 0) continue;
    ASSERT_OK(AwaitStored(*disk));
    ASSERT_THAT(Stored(), testing::ElementsAreArray(model.files));
    if (step % 100 == 0) ASSERT_OK(disk->Refresh());
  }
}

TEST_F(BucketDiskTest, RowsThatAreStillGrowingStayHere) {
  const auto disk = Open();
  ASSERT_OK(disk->WriteEnd(kRows, 0, "ro"));
  ASSERT_OK(disk->Write("checkpoints/0001-0000000004.0-of-1.ckpt", {"earlier"}));
  ASSERT_OK(disk->Refresh());
  EXPECT_EQ(Stored().size(), 1);
  EXPECT_EQ(Text(*disk, kRows), "ro");
}

TEST_F(BucketDiskTest, ALogGoesOnFromAStoredOneAndIsUploadedUnasked) {
  ASSERT_OK(store_->Put("run/metrics.jsonl", "one\ntwo\n", IfExists::kReplace));
  std::latch uploading(1);
  const auto disk = Open();
  Trap("CompleteUpload", [&] { uploading.count_down(); });
  ASSERT_OK(disk->WriteEnd(kMetricsFile, 4, "2\n"));
  uploading.wait();
  ASSERT_OK(disk->WriteEnd(kMetricsFile, 6, "3\n"));
  ASSERT_OK(AwaitStored(*disk));
  EXPECT_EQ(Stored()["metrics.jsonl"], "one\n2\n3\n");
}

TEST_F(BucketDiskTest, AFolderHasItsIndexOnlyWhileItIsWhole) {
  const auto disk = Open();
  for (const char* name : {"a/users/0", "a/index.json", "b/users/1"})
    ASSERT_OK(disk->Write(name, {name}));
  ASSERT_OK(disk->Refresh());
  TakeUploads();
  ASSERT_OK(disk->Rename("a", "b"));
  EXPECT_EQ(Text(*disk, "b/index.json"), "a/index.json");
  ASSERT_OK(AwaitStored(*disk));
  EXPECT_THAT(TakeUploads(), ElementsAre("b/users/0", "b/index.json"));
  EXPECT_THAT(Stored(),
              ElementsAre(Pair("b/index.json", "a/index.json"), Pair("b/users/0", "a/users/0")));
}

TEST_F(BucketDiskTest, AFileOfManyPartsComesBack) {
  std::string bytes(size_t{35} << 20, '\0');
  for (size_t i = 0; i < bytes.size(); i += 4099) bytes[i] = static_cast<char>(i);
  const auto disk = Open();
  ASSERT_OK(disk->Write("a", {bytes}));
  ASSERT_OK(disk->Refresh());
  ASSERT_OK(disk->Rename("a", "b"));
  ASSERT_OK(AwaitStored(*disk));
  EXPECT_TRUE(Text(*Open(), "b") == bytes);
}

TEST_F(BucketDiskTest, ACopyIsNeverOfTwoVersions) {
  ASSERT_OK(store_->Put("run/a", std::string(PartBytes(0) + 1, '1'), IfExists::kReplace));
  Trap("CopyPart", [&] {
    EXPECT_OK(store_->Put("run/a", std::string(PartBytes(0) + 2, '2'), IfExists::kReplace));
  });
  RemoteFolder remote({store_, store_}, "run/", {});
  EXPECT_TRUE(absl::IsFailedPrecondition(
      remote.Make({.kind = Change::Kind::kCopy, .name = "b", .from = "a"})));
  EXPECT_TRUE(absl::IsNotFound(store_->Head("run/b").status()));
  EXPECT_THAT(ValueOf(store_->ListUploads("")), IsEmpty());
}

TEST_F(BucketDiskTest, AnOutageIsNeitherDamageNorAMissingFile) {
  ASSERT_OK(store_->Put(absl::StrCat("run/", kCheckpoint), "bytes", IfExists::kReplace));
  const auto disk = Open(/*timeout_seconds=*/0);
  ASSERT_TRUE(disk->Has(kCheckpoint));
  down_ = true;
  EXPECT_TRUE(absl::IsUnavailable(CheckpointStore(*disk).LoadNewestWhole().status()));
  EXPECT_TRUE(absl::IsUnavailable(FindStoredRun(*Open(0)).status()));
  down_ = false;
  // Its user may have taken the error for an empty file.
  EXPECT_TRUE(absl::IsUnavailable(disk->WriteEnd(kMetricsFile, 0, "start\n")));
  EXPECT_TRUE(absl::IsUnavailable(disk->Remove(kCheckpoint)));
}

TEST_F(BucketDiskTest, SeesOthersChangesAfterARefreshOrItsFirstTerm) {
  const auto disk = Open();
  const auto other = Open();
  const auto replace = [&](const char* text) {
    ASSERT_OK(other->Write(kJobFile, {text}));
    ASSERT_OK(AwaitStored(*other));
  };
  EXPECT_FALSE(disk->Has(kJobFile));
  replace("one");
  ASSERT_OK(disk->Refresh());
  replace("two");
  EXPECT_EQ(Text(*disk, kJobFile), "two");
  replace("three");
  ASSERT_OK(disk->BeginTerm(0, 1, "mine"));
  EXPECT_EQ(Text(*disk, kJobFile), "three");
  EXPECT_TRUE(HasServedFrom(*disk, 0));
  EXPECT_FALSE(HasServedFrom(*disk, 1));
}

TEST_F(BucketDiskTest, ATermHasOneHolderWhoMayBeginTheNext) {
  const auto first = Open();
  const auto second = Open();
  ASSERT_OK(first->BeginTerm(0, 1, "first"));
  EXPECT_OK(first->BeginTerm(0, 1, "first"));
  EXPECT_TRUE(absl::IsAlreadyExists(second->BeginTerm(0, 1, "second")));
  EXPECT_TRUE(absl::IsNotFound(second->Get(TermFile(0, 2)).status()));
  Trap("Get", [&] { EXPECT_OK(first->BeginTerm(0, 2, "first again")); });
  ASSERT_OK(first->Write(kJobFile, {"job"}));
  EXPECT_OK(AwaitStored(*first));
  EXPECT_THAT(ValueOf(second->List("terms/0")), ElementsAre("term.1", "term.2"));
}

TEST_F(BucketDiskTest, AHolderThatIsFrozenInAnyRequestChangesNothing) {
  int64_t term = 0;
  for (const char* method :
       {"CreateUpload", "PutPart", "Get", "CompleteUpload", "Head", "DeleteVersion"}) {
    for (const bool removes : {false, true}) {
      SCOPED_TRACE(absl::StrCat(method, " ", removes));
      if (!removes && (method == std::string("Head") || method == std::string("DeleteVersion")))
        continue;
      ASSERT_OK(store_->Put("run/best.safetensors", "new", IfExists::kReplace));
      const auto next = Open();
      const auto old = Open();
      ASSERT_OK(old->BeginTerm(0, ++term, "old"));
      ASSERT_OK(old->Refresh());
      Trap(method, [&] {
        ASSERT_OK(next->BeginTerm(0, ++term, "next"));
        ASSERT_OK(next->Write(kBestModelFile, {"new"}));
        ASSERT_OK(AwaitStored(*next));
      });
      ASSERT_OK(removes ? old->Remove(kBestModelFile) : old->Write(kBestModelFile, {"old"}));
      old->Write(kSummaryFile, {"old"}).IgnoreError();
      EXPECT_EQ(AwaitStored(*old), LockedOut(*old));
      EXPECT_EQ(old->Write(kSummaryFile, {"old"}), LockedOut(*old));
      EXPECT_THAT(Stored(), ElementsAre(Pair(kBestModelFile, "new")));
      EXPECT_THAT(ValueOf(store_->ListUploads("")), IsEmpty());
    }
  }
}

TEST_F(BucketDiskTest, OnlyTheHolderDeletesWithoutACondition) {
  refuses_if_match_ = true;
  ASSERT_OK(store_->Put("run/best.safetensors", "old", IfExists::kReplace));
  const auto next = Open();
  const auto old = Open();
  ASSERT_OK(old->BeginTerm(0, 1, "old"));
  Trap("DeleteVersion", [&] {
    ASSERT_OK(next->BeginTerm(0, 2, "next"));
    ASSERT_OK(next->Write(kBestModelFile, {"new"}));
    ASSERT_OK(AwaitStored(*next));
  });
  ASSERT_OK(old->Remove(kBestModelFile));
  EXPECT_EQ(AwaitStored(*old), LockedOut(*old));
  EXPECT_THAT(Stored(), ElementsAre(Pair(kBestModelFile, "new")));
  ASSERT_OK(next->Remove(kBestModelFile));
  ASSERT_OK(AwaitStored(*next));
  EXPECT_THAT(Stored(), IsEmpty());
}

TEST_F(BucketDiskTest, ANewHolderAbortsOnlyItsOwnShardsUploads) {
  for (const char* key : {"run/model.safetensors", "run/checkpoints/incarnation.1", "run/mine.zip",
                          "run/checkpoints/0001-0000000005.1-of-2.ckpt.rows"}) {
    ASSERT_OK(store_->CreateUpload(key).status());
  }
  ASSERT_OK(Open()->BeginTerm(1, 1, "one"));
  EXPECT_EQ(ValueOf(store_->ListUploads("")).size(), 2);
  ASSERT_OK(Open()->BeginTerm(0, 1, "zero"));
  EXPECT_THAT(ValueOf(store_->ListUploads("")),
              ElementsAre(testing::Field(&Upload::key, "run/mine.zip")));
}

TEST_F(BucketDiskTest, WhatWasKeptIsUploadedOnlyByTheNextHolder) {
  int64_t term = 0;
  for (const bool another_ran : {true, false}) {
    ASSERT_OK(store_->Put("run/best.safetensors", "one", IfExists::kReplace));
    auto disk = Open(/*timeout_seconds=*/0);
    ASSERT_OK(disk->BeginTerm(0, ++term, "first"));
    ASSERT_OK(disk->Refresh());
    down_ = true;
    ASSERT_OK(disk->Rename(kBestModelFile, "aside"));
    ASSERT_OK(disk->Write(kBestModelFile, {"two"}));
    EXPECT_TRUE(absl::IsUnavailable(AwaitStored(*disk)));
    const std::filesystem::path kept = ValueOf(disk->KeepLocally());
    disk = Open();
    EXPECT_EQ(ValueOf(ReadFile(kept / kBestModelFile, 9)), "two");

    down_ = false;
    if (another_ran) ASSERT_OK(Open()->BeginTerm(0, ++term, "another"));
    ASSERT_OK(disk->BeginTerm(0, ++term, "again"));
    ASSERT_OK(disk->UploadKept());
    EXPECT_EQ(Text(*disk, kBestModelFile), another_ran ? "one" : "two");
    EXPECT_EQ(std::filesystem::exists(kept), another_ran);
  }
  EXPECT_EQ(Stored()["aside"], "one");
  EXPECT_EQ(StagedFiles(), 0);
}

TEST_F(BucketDiskTest, WhatWasKeptIsNotUploadedOverAnotherRun) {
  const std::filesystem::path kept = KeepAModel();
  ASSERT_OK(store_->Delete("run/" + TermFile(0, 1)));
  ASSERT_OK(Open()->BeginTerm(0, 1, "of another run"));
  for (const int64_t term : {2, 3}) {
    const auto disk = Open();
    ASSERT_OK(disk->BeginTerm(0, term, "again"));
    ASSERT_OK(disk->UploadKept());
    EXPECT_THAT(Stored(), IsEmpty());
    EXPECT_TRUE(std::filesystem::exists(kept / kModelFile));
  }
}

TEST_F(BucketDiskTest, WhatWasKeptOutlastsASecondOutage) {
  KeepAModel();
  auto disk = Open(/*timeout_seconds=*/0);
  ASSERT_OK(disk->BeginTerm(0, 2, "second"));
  down_ = true;
  EXPECT_TRUE(absl::IsUnavailable(disk->UploadKept()));
  disk = Open();
  down_ = false;
  ASSERT_OK(disk->BeginTerm(0, 3, "third"));
  ASSERT_OK(disk->UploadKept());
  EXPECT_THAT(Stored(), ElementsAre(Pair(kModelFile, "kept")));
}

TEST_F(BucketDiskTest, ResultsCanBeKeptAfterAFailedRead) {
  ASSERT_OK(store_->Put("run/report.html", "page", IfExists::kReplace));
  auto disk = Open(/*timeout_seconds=*/0);
  ASSERT_OK(disk->BeginTerm(0, 1, "first"));
  ASSERT_OK(disk->Refresh());
  down_ = true;
  EXPECT_FALSE(disk->IsUploading(kSummaryFile));
  ASSERT_OK(disk->Write(kSummaryFile, {"finished"}));
  ASSERT_OK(disk->WriteEnd(kMetricsFile, 0, "end\n"));
  EXPECT_TRUE(absl::IsUnavailable(disk->Read(kReportFile).status()));
  EXPECT_TRUE(disk->IsUploading(kSummaryFile));
  ASSERT_OK(disk->KeepLocally().status());

  disk = Open();
  down_ = false;
  ASSERT_OK(disk->BeginTerm(0, 2, "again"));
  ASSERT_OK(disk->UploadKept());
  EXPECT_THAT(Stored(), ElementsAre(Pair(kMetricsFile, "end\n"), Pair(kReportFile, "page"),
                                    Pair(kSummaryFile, "finished")));
}

}  // namespace
}  // namespace accrual

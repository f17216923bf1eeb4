// What every ObjectStore must do. tests/test_store.py runs it again on a real server.

#include <absl/strings/str_cat.h>

#include <cstdlib>

#include "common/base/testing.h"
#include "common/store/bucket.h"
#include "common/store/memory_store.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;

class ObjectStoreTest : public testing::Test {
 protected:
  void Put(std::string_view key, std::string_view bytes) {
    ASSERT_OK(store_->Put(key, bytes, IfExists::kReplace));
  }

  void Copy(const ObjectInfo& from, std::string_view to) {
    const Upload upload = ValueOf(store_->CreateUpload(to));
    std::vector<std::string> etags;
    for (uint64_t offset = 0; offset < from.size; offset += kLeastPartBytes) {
      const uint64_t size = std::min(kLeastPartBytes, from.size - offset);
      const int number = static_cast<int>(etags.size()) + 1;
      etags.push_back(ValueOf(store_->CopyPart(upload, number, from, offset, size)));
    }
    ASSERT_OK(store_->CompleteUpload(upload, etags));
  }

  const char* bucket_ = std::getenv("ACCRUAL_TEST_BUCKET");
  std::unique_ptr<ObjectStore> store_ = bucket_ != nullptr
                                            ? ValueOf(OpenBucket(bucket_, Patience::Long()))
                                            : std::make_unique<MemoryStore>();
};

TEST_F(ObjectStoreTest, KeepsCopiesAndDeletesObjects) {
  const std::string key = "odd/a b+c%20&é=?#.txt";
  EXPECT_TRUE(absl::IsNotFound(store_->Head(key).status()));
  Put(key, "content");
  Put("empty", "");
  EXPECT_EQ(ValueOf(store_->Get("empty")), "");
  const ObjectInfo object = ValueOf(store_->Head(key));
  EXPECT_EQ(object.size, 7);
  EXPECT_THAT(ValueOf(store_->List("odd/", "")).objects,
              ElementsAre(testing::FieldsAre(key, 7, object.etag)));
  Copy(object, "copy");
  EXPECT_EQ(ValueOf(store_->Get("copy")), "content");
  EXPECT_OK(store_->Delete(key));
  EXPECT_OK(store_->Delete(key));
  EXPECT_EQ(store_->Get(key).status(),
            absl::NotFoundError(store_->UrlOf(key) + ": there is no such object"));
}

TEST_F(ObjectStoreTest, ReadsRangesOfOneVersion) {
  Put("digits", "0123456789");
  const ObjectInfo object = ValueOf(store_->Head("digits"));
  std::string range(3, ' ');
  ASSERT_OK(store_->GetRange(object, 7, range));
  EXPECT_EQ(range, "789");
  EXPECT_OK(store_->GetRange(object, 10, {}));
  Put("digits", "9876543210");
  EXPECT_TRUE(absl::IsFailedPrecondition(store_->GetRange(object, 7, range)));
}

TEST_F(ObjectStoreTest, CreatesOnlyOnce) {
  Put("once", "first");
  EXPECT_TRUE(absl::IsAlreadyExists(store_->Put("once", "second", IfExists::kFail)));
  EXPECT_EQ(ValueOf(store_->Get("once")), "first");
}

TEST_F(ObjectStoreTest, DeletesOnlyOneVersion) {
  Put("version", "first");
  const ObjectInfo first = ValueOf(store_->Head("version"));
  Put("version", "second");
  EXPECT_TRUE(absl::IsFailedPrecondition(store_->DeleteVersion(first)));
  // After a lost answer, a store may find that the condition no longer holds.
  const absl::Status status = store_->DeleteVersion(ValueOf(store_->Head("version")));
  EXPECT_TRUE(status.ok() || absl::IsFailedPrecondition(status)) << status;
  EXPECT_TRUE(absl::IsNotFound(store_->Head("version").status()));
}

TEST_F(ObjectStoreTest, ListsByFolder) {
  for (const char* key : {"list/b", "list/a/1", "list/a/2", "list/a.txt", "lists"}) Put(key, "x");
  const auto named = [](const char* key) { return Field(&ObjectInfo::key, key); };
  const Listing folder = ValueOf(store_->List("list/", "/"));
  EXPECT_THAT(folder.objects, ElementsAre(named("list/a.txt"), named("list/b")));
  EXPECT_THAT(folder.prefixes, ElementsAre("list/a/"));
  EXPECT_THAT(ValueOf(store_->List("list/a", "")).objects,
              ElementsAre(named("list/a.txt"), named("list/a/1"), named("list/a/2")));
  EXPECT_THAT(ValueOf(store_->List("none/", "/")).objects, IsEmpty());
}

TEST_F(ObjectStoreTest, ListsMoreThanAPage) {
  constexpr int kCount = 1003;
  for (int i = 0; i < kCount; ++i) {
    Put(absl::StrCat("many/", i), "");
    ASSERT_OK(store_->CreateUpload(absl::StrCat("open/", i)).status());
  }
  EXPECT_EQ(ValueOf(store_->List("many/", "/")).objects.size(), kCount);
  EXPECT_EQ(ValueOf(store_->ListUploads("open/")).size(), kCount);
}

TEST_F(ObjectStoreTest, AnAbortedUploadCannotComplete) {
  const Upload upload = ValueOf(store_->CreateUpload("aborted/file"));
  const std::vector<std::string> etags = {ValueOf(store_->PutPart(upload, 1, "text"))};
  const std::vector<Upload> open = ValueOf(store_->ListUploads("aborted/"));
  EXPECT_THAT(open, testing::Contains(testing::FieldsAre(upload.key, upload.id)));
  for (const Upload& each : open) ASSERT_OK(store_->AbortUpload(each));
  EXPECT_OK(store_->AbortUpload(upload));
  EXPECT_THAT(ValueOf(store_->ListUploads("aborted/")), IsEmpty());
  EXPECT_TRUE(absl::IsNotFound(store_->CompleteUpload(upload, etags)));
  EXPECT_TRUE(absl::IsNotFound(store_->Head(upload.key).status()));
}

TEST_F(ObjectStoreTest, WritesAndCopiesInParts) {
  std::string large(kLeastPartBytes + 100, ' ');
  for (size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  const Upload upload = ValueOf(store_->CreateUpload("large"));
  const std::vector<std::string> etags = {ValueOf(store_->PutPart(upload, 1, large)),
                                          ValueOf(store_->PutPart(upload, 2, "tail"))};
  ASSERT_OK(store_->CompleteUpload(upload, etags));
  Copy(ValueOf(store_->Head("large")), "large-copy");
  EXPECT_TRUE(ValueOf(store_->Get("large-copy")) == large + "tail");
}

TEST(PartBytesTest, StaysWithinTheLimits) {
  for (const uint64_t size : {uint64_t{1}, (uint64_t{200} << 30) + 1, uint64_t{5} << 40}) {
    EXPECT_GE(PartBytes(size), kLeastPartBytes);
    EXPECT_LE(PartBytes(size), uint64_t{5} << 30);
    EXPECT_GE(PartBytes(size) * kMostParts, size);
  }
}

}  // namespace
}  // namespace accrual

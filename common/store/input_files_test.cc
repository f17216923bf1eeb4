#include "common/store/input_files.h"

#include "common/base/testing.h"
#include "common/store/memory_store.h"

namespace accrual {
namespace {

using testing::ElementsAre;

class InputFilesTest : public testing::Test {
 protected:
  void Put(const std::string& key, std::string_view bytes = "x") {
    ASSERT_OK(store_->Put(key, bytes, IfExists::kReplace));
  }

  std::unique_ptr<ObjectStore> unopened_ = std::make_unique<MemoryStore>();
  ObjectStore* store_ = unopened_.get();
  InputFiles files_{{Patience::Brief(),
                     [this](std::string_view, const Patience&) { return std::move(unopened_); },
                     ObjectCache::Options{TestFolder(), 10}}};
};

TEST_F(InputFilesTest, PatternsMatchInABucketAsOnADisk) {
  const std::string folder = TestFolder();
  for (const char* key : {"a/1.csv", "a/.2.csv", "a/b/3.csv", "a-b/4.csv", "a.csv", "[c]/5.csv"}) {
    Put(key);
    WriteTestFile(folder + "/" + key, "x");
  }
  const auto matches = [&](const std::string& root, const char* pattern) {
    std::vector<std::string> found = ValueOf(files_.Glob(root + pattern));
    for (std::string& path : found) path.erase(0, root.size());
    return found;
  };
  EXPECT_THAT(matches("s3://memory", "/a*/*.csv"), ElementsAre("/a-b/4.csv", "/a/1.csv"));
  for (const char* pattern :
       {"/*", "/*/", "/a*/*.csv", "/*/b/?.csv", "/a/[0-9]*", "/a/.*.csv", "/\\[c]/*", "/none/*"}) {
    EXPECT_EQ(matches("s3://memory", pattern), matches(folder, pattern)) << pattern;
  }
}

TEST_F(InputFilesTest, ObjectsThatMarkFoldersAreNoFiles) {
  for (const char* key : {"data", "data/", "data/cats", "data/cats/", "data/empty"}) Put(key, "");
  Put("data/cats/1.png");
  EXPECT_TRUE(ValueOf(files_.remote().Exists("s3://memory/data")));
  EXPECT_FALSE(ValueOf(files_.remote().Exists("s3://memory/dat")));
  EXPECT_THAT(ValueOf(files_.Names("s3://memory/data/")), ElementsAre("cats", "empty"));
  EXPECT_TRUE(files_.IsFolder("s3://memory/data/cats"));
  EXPECT_FALSE(files_.IsFolder("s3://memory/data/empty"));
  EXPECT_THAT(ValueOf(files_.Names("s3://memory/data/cats")), ElementsAre("1.png"));
}

TEST_F(InputFilesTest, KeepsToTheVersionThatItSawFirst) {
  const std::string large(9 << 20, 'a');
  Put("small", "first");
  Put("large", large + "end");
  EXPECT_EQ(ValueOf(files_.Map("s3://memory/small")).view, "first");
  EXPECT_TRUE(ValueOf(files_.Map("s3://memory/large")).view == large + "end");
  Put("small", "later");
  Put("large", large + "new");
  EXPECT_EQ(ValueOf(files_.Map("s3://memory/small")).view, "first");
  EXPECT_THAT(files_.Map("s3://memory/large"), IsBadInput("large: was changed or deleted"));
  EXPECT_THAT(files_.Map("s3://memory/none"), IsBadInput("none: does not exist"));
}

TEST(ExpandPathTest, KeepsAndJoinsUrls) {
  const auto expand = [](const char* text, const char* root) {
    return ValueOf(ExpandPath(text, root)).string();
  };
  EXPECT_EQ(expand("s3://bucket/a//b", "/home"), "s3://bucket/a//b");
  EXPECT_EQ(expand("${NOT_SET:-s3://other}/a", "s3://bucket"), "s3://other/a");
  EXPECT_EQ(expand("./../b/c", "s3://bucket/a"), "s3://bucket/b/c");
  EXPECT_EQ(expand("/local", "s3://bucket/a"), "/local");
}

}  // namespace
}  // namespace accrual

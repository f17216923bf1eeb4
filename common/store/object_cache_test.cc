#include "common/store/object_cache.h"

#include <future>

#include "common/base/testing.h"

namespace accrual {
namespace {

namespace fs = std::filesystem;

// Each ObjectCache stands for a process.
class ObjectCacheTest : public testing::Test {
 protected:
  // The content is the id, so its length is the entry's size.
  std::optional<Bytes> Map(ObjectCache& cache, const std::string& id) {
    std::optional<Bytes> bytes =
        ValueOf(cache.Map(id, id.size(), [&](const FileDescriptor& file, const fs::path& path) {
          ++fills_;
          return WriteAll(file, id, path);
        }));
    EXPECT_EQ(bytes.value_or(Bytes{id, nullptr}).view, id);
    return bytes;
  }

  ObjectCache::Options options_{TestFolder() / "new/cache", 10};
  int fills_ = 0;
};

TEST_F(ObjectCacheTest, ProcessesShareTheEntriesAndTheLimit) {
  ObjectCache one(options_);
  ObjectCache two(options_);
  EXPECT_TRUE(Map(one, "aaaa"));
  EXPECT_TRUE(Map(two, "bbbb"));
  EXPECT_FALSE(Map(one, "cccc"));
  EXPECT_FALSE(Map(two, "cccc"));
  EXPECT_TRUE(Map(one, "bbbb"));
  EXPECT_EQ(fills_, 2);
}

TEST_F(ObjectCacheTest, EvictsTheOldestOfWhatIsNoLongerUsed) {
  ObjectCache earlier(options_);
  const std::optional<Bytes> mapped = Map(earlier, "aaa");
  for (const char* id : {"bbb", "ccc"}) Map(earlier, id);
  ObjectCache later(options_);
  EXPECT_FALSE(Map(later, "larger than all"));
  EXPECT_TRUE(Map(later, "ddd"));
  fills_ = 0;
  for (const char* id : {"aaa", "ccc", "ddd"}) EXPECT_TRUE(Map(later, id));
  EXPECT_FALSE(Map(later, "bbb"));
  EXPECT_EQ(fills_, 0);
}

TEST_F(ObjectCacheTest, AFailedEntryIsFilledAgain) {
  ObjectCache cache(options_);
  const auto fail = [](const FileDescriptor&, const fs::path&) {
    return absl::UnknownError("cut");
  };
  EXPECT_EQ(cache.Map("aaaaaaaa", 8, fail).status(), absl::UnknownError("cut"));
  EXPECT_TRUE(Map(cache, "aaaaaaaa"));
}

TEST_F(ObjectCacheTest, WaitsForAProcessThatIsFilling) {
  ObjectCache one(options_);
  ObjectCache two(options_);
  std::future<std::optional<Bytes>> waiter;
  ASSERT_OK(one.Map("aaaa", 4,
                    [&](const FileDescriptor& file, const fs::path& path) {
                      waiter = std::async(std::launch::async, [&] { return Map(two, "aaaa"); });
                      return WriteAll(file, "aaaa", path);
                    })
                .status());
  EXPECT_TRUE(waiter.get());
  EXPECT_EQ(fills_, 0);
}

TEST_F(ObjectCacheTest, TakesOverFromAProcessThatIsFrozen) {
  ObjectCache frozen(options_);
  options_.silence = {};
  ObjectCache other(options_);
  const auto fill = [&](const FileDescriptor& file, const fs::path& path) {
    EXPECT_TRUE(Map(other, "aaaaaaaa"));
    return WriteAll(file, "aaaaaaaa", path);
  };
  EXPECT_EQ(ValueOf(frozen.Map("aaaaaaaa", 8, fill)).value_or(Bytes()).view, "aaaaaaaa");
  EXPECT_EQ(fills_, 1);
}

TEST_F(ObjectCacheTest, MakesItsFolderAgain) {
  ObjectCache one(options_);
  ObjectCache two(options_);
  EXPECT_TRUE(Map(one, "aaaa"));
  EXPECT_TRUE(Map(two, "bbbb"));
  fs::remove_all(options_.folder);
  EXPECT_TRUE(Map(one, "cccc"));
  EXPECT_TRUE(Map(two, "aaaa"));
  EXPECT_FALSE(Map(one, "bbbb"));
  EXPECT_EQ(fs::status(options_.folder).permissions(), fs::perms::owner_all);
}

TEST_F(ObjectCacheTest, TrustsNothingElseInItsFoldersPlace) {
  options_.must_be_own = true;
  ObjectCache cache(options_);
  EXPECT_TRUE(Map(cache, "aaaa"));
  fs::remove_all(options_.folder);
  fs::create_directory_symlink(options_.folder.parent_path(), options_.folder);
  const auto fill = [](const FileDescriptor&, const fs::path&) { return absl::OkStatus(); };
  EXPECT_THAT(cache.Map("aaaa", 4, fill).status(), IsBadInput("trust it"));
}

}  // namespace
}  // namespace accrual

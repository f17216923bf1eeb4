#include "common/tensor/rows.h"

#include <gmock/gmock.h>

#include <set>

#include "common/base/random.h"

namespace accrual {
namespace {

using testing::ElementsAre;

TEST(RowsTest, EveryKeyHasAnIdOfItsOwn) {
  for (const int64_t key : {int64_t{0}, int64_t{-1}, INT64_MIN, INT64_MAX})
    EXPECT_EQ(KeyOfId(IdOfKey(key)), key);
  for (uint64_t i = 0; i < 10'000; ++i)
    EXPECT_EQ(IdOfKey(KeyOfId(RandomBits(1, i))), RandomBits(1, i));
  // The first output of SplitMix64 from the seed 0.
  EXPECT_EQ(IdOfKey(static_cast<int64_t>(0x9e3779b97f4a7c15)), 0xe220a8397b1dcdaf);
}

TEST(RowsTest, ConsecutiveKeysFillTheShardsEvenly) {
  std::vector<int64_t> keys(30'000);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = static_cast<int64_t>(i) << 32;
  const Lookup lookup(keys);
  size_t all = 0;
  for (int shard = 0; shard < 3; ++shard) {
    const size_t count = Buckets().Part(shard, 3).Within(lookup.ids()).size();
    EXPECT_NEAR(count, 10'000, 400);
    all += count;
  }
  EXPECT_EQ(all, keys.size());
}

TEST(RowsTest, ALookupHasEachKeyOnceAndInOrder) {
  v1::Table table;
  table.set_dim(1);
  for (uint64_t count = 0; count < 300; ++count) {
    std::vector<int64_t> keys(count);
    std::set<RowId> ids;
    for (size_t i = 0; i < count; ++i) {
      // In every third case, all ids share their top bits.
      const uint64_t draw = RandomBits(count, i) % 100;
      keys[i] = count % 3 == 0 ? KeyOfId(draw) : static_cast<int64_t>(draw);
      ids.insert(IdOfKey(keys[i]));
    }
    const Lookup lookup(keys);
    ASSERT_THAT(lookup.ids(), testing::ElementsAreArray(ids));
    std::vector<float> rows;
    rows.reserve(ids.size());
    for (const RowId id : ids) rows.push_back(static_cast<float>(id % 4096));
    std::vector<float> spread(count);
    lookup.Spread(table, rows.data(), spread.data(), 1);
    for (size_t i = 0; i < count; ++i) ASSERT_EQ(spread[i], IdOfKey(keys[i]) % 4096);
  }
}

TEST(RowsTest, AKeysGradientsAreAddedInTheOrderOfTheExamples) {
  v1::Table table;
  table.set_dim(1);
  table.mutable_settings()->set_min_count(2);
  const std::vector<int64_t> keys = {0, 0, 7, 0};
  const std::vector<float> gradients = {1e8F, 1, 3, -1e8F};
  const RowList rows = Lookup(keys).Collect(table, gradients.data(), 1, 2);
  ASSERT_THAT(rows.ids, ElementsAre(IdOfKey(0), IdOfKey(7)));
  // The 1 is rounded away, and the counts are not scaled.
  EXPECT_THAT(rows.values.span(), ElementsAre(0, 3, 6, 1));
}

TEST(RowsTest, ASumHasTheRowsOfBothSides) {
  RowSet sum = {{0, {{1, 3}, HostBuffer::Filled(2, 1)}}, {1, {}}};
  AddRows(sum, {{0, {{2, 3, 4}, HostBuffer::Filled(3, 10)}}, {2, {{5}, HostBuffer::Filled(1, 5)}}});
  EXPECT_THAT(sum[0].ids, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(sum[0].values.span(), ElementsAre(1, 10, 11, 10));
  EXPECT_THAT(sum[2].values.span(), ElementsAre(5));
  EXPECT_EQ(sum.size(), 3);
}

}  // namespace
}  // namespace accrual

#include "agent/task_rows.h"

#include <cstring>

#include "common/base/testing.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

class TaskRowsTest : public testing::Test {
 protected:
  TaskRowsTest() {
    graph_.add_tables()->set_dim(1);
    graph_.add_tables()->set_dim(1);
  }

  // Each table has half of the scratch memory.
  void Put(int table, const std::vector<int64_t>& keys) {
    v1::KeyedRows& part = *parts_.Add();
    part.set_table(table);
    part.set_count(std::ssize(keys));
    part.set_keys(table * kHalf);
    part.set_rows(table * kHalf + kHalf / 2);
    std::memcpy(scratch_.data() + part.keys(), keys.data(), keys.size() * sizeof(int64_t));
  }

  std::span<float> RowsOf(int table, size_t count) {
    return scratch_.span().subspan(table * kHalf + kHalf / 2, count);
  }

  // A row's value is its key, plus 100 in the second table.
  absl::Status Read() {
    return rows_.Read(std::exchange(parts_, {}), scratch_, [&](RowSet& wanted) {
      std::vector<float>& pulled = pulls_.emplace_back();
      for (auto& [table, list] : wanted) {
        list.values = HostBuffer::Allocate(list.ids.size());
        for (size_t i = 0; i < list.ids.size(); ++i) {
          pulled.push_back(static_cast<float>(KeyOfId(list.ids[i]) + int64_t{100} * table));
          list.values.data()[i] = pulled.back();
        }
      }
      return absl::OkStatus();
    });
  }

  static constexpr int64_t kHalf = 32;
  v1::Graph graph_;
  TaskRows rows_{graph_};
  TaskRows::Parts parts_;
  const HostBuffer scratch_ = HostBuffer::Filled(2 * kHalf, 0);
  std::vector<std::vector<float>> pulls_;
};

TEST_F(TaskRowsTest, ARowIsPulledOnce) {
  Put(0, {5, -3, 5, 9});
  Put(1, {5});
  ASSERT_OK(Read());
  EXPECT_THAT(RowsOf(0, 4), ElementsAre(5, -3, 5, 9));
  EXPECT_THAT(RowsOf(1, 1), ElementsAre(105));
  Put(0, {9, 9, -3});
  ASSERT_OK(Read());
  EXPECT_THAT(RowsOf(0, 3), ElementsAre(9, 9, -3));
  Put(0, {7, 5});
  ASSERT_OK(Read());
  EXPECT_THAT(RowsOf(0, 2), ElementsAre(7, 5));
  EXPECT_THAT(pulls_, ElementsAre(UnorderedElementsAre(5, -3, 9, 105), ElementsAre(7)));
}

TEST_F(TaskRowsTest, GradientsNeedNotBeThoseOfTheLatestKeys) {
  Put(0, {1, 2});
  ASSERT_OK(Read());
  Put(0, {2, 2});
  std::ranges::fill(RowsOf(0, 2), 3);
  const RowSet gradients = ValueOf(rows_.Collect(parts_, scratch_, 0.5));
  ASSERT_EQ(gradients.size(), 1);
  EXPECT_THAT(gradients.at(0).ids, ElementsAre(IdOfKey(2)));
  EXPECT_THAT(gradients.at(0).values.span(), ElementsAre(3));
}

TEST_F(TaskRowsTest, RowsBeyondTheMemoryAreRefused) {
  Put(1, {1});
  parts_[0].set_count(kHalf / 2 + 1);
  EXPECT_FALSE(Read().ok());
  EXPECT_TRUE(pulls_.empty());
}

}  // namespace
}  // namespace accrual

#include "agent/lease_sum.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/testing.h"

namespace accrual {
namespace {

using testing::ElementsAre;

class LeaseSumTest : public testing::Test {
 protected:
  LeaseSum Sum(int assignments, double loss_scale = 0) {
    v1::Lease lease;
    lease.set_loss_scale(loss_scale);
    for (int i = 0; i < assignments; ++i) lease.add_assignments();
    return {lease, trained_};
  }

  // Of a statistic and two elements that train.
  std::optional<LeaseResult> Add(LeaseSum& sum, int index, std::array<float, 3> values,
                                 bool announced = false) {
    const HostBuffer gradient = HostBuffer::Allocate(values.size());
    std::ranges::copy(values, gradient.data());
    v1::ToAgent::Answer answer = answer_;
    answer.mutable_trailer()->set_factor(0.5);
    answer.mutable_trailer()->add_weights(index);
    answer.mutable_trailer()->add_unused(index == 1 ? 7 : 8);
    answer.mutable_trailer()->add_unused(9);
    // A table's one row has the statistic's gradient, unless a test gives another.
    const RowSet rows = {{0, {{1}, HostBuffer::Filled(1, row_.value_or(values[0]))}}};
    return sum.Add(index, answer, {gradient, rows}, announced, threads_);
  }

  LeaseResult Only(std::array<float, 3> values, bool announced, double loss_scale = 0) {
    LeaseSum sum = Sum(1, loss_scale);
    return Add(sum, 0, values, announced).value_or(LeaseResult{});
  }

  const LeaseSum::Ranges trained_ = {{1, 3}};
  ThreadPool threads_{2};
  v1::ToAgent::Answer answer_;
  std::optional<float> row_;
};

TEST_F(LeaseSumTest, AnswersInAnyOrderAreAddedInTheTreesOrder) {
  // Only (1e8 + -1e8) + 1 gives 1.
  const std::array<float, 3> terms = {1e8, -1e8, 1};
  std::array<int, 3> order = {0, 1, 2};
  do {
    LeaseSum sum = Sum(3);
    LeaseResult result;
    for (const int index : order) {
      result = Add(sum, index, {terms[index], terms[index], 2}).value_or(LeaseResult{});
    }
    EXPECT_THAT(result.contribution.span(), ElementsAre(1, 0.5, 3));
    EXPECT_THAT(result.rows[0].values.span(), ElementsAre(1));
    EXPECT_THAT(result.trailer.weights(), ElementsAre(0, 1, 2));
    EXPECT_THAT(result.trailer.unused(), ElementsAre(9));
    EXPECT_FALSE(result.trailer.has_factor());
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(LeaseSumTest, TheServerScalesOnlyBucketsThatStand) {
  const LeaseResult stands = Only({1, 2, 4}, /*announced=*/true);
  EXPECT_THAT(stands.contribution.span(), ElementsAre(1, 2, 4));
  EXPECT_TRUE(stands.trailer.has_factor() && !stands.restart);
  answer_.set_buckets_changed(true);
  const LeaseResult changed = Only({1, 2, 4}, /*announced=*/true);
  EXPECT_THAT(changed.contribution.span(), ElementsAre(1, 1, 2));
  EXPECT_TRUE(!changed.trailer.has_factor() && changed.restart);
}

TEST_F(LeaseSumTest, OnlyAGradientUnderALossScaleMayOverflow) {
  const LeaseResult skipped = Only({1, INFINITY, 4}, /*announced=*/true, /*loss_scale=*/8);
  EXPECT_THAT(skipped.contribution.span(), ElementsAre(1, 0, 0));
  EXPECT_TRUE(skipped.trailer.overflow() && skipped.restart && !skipped.trailer.non_finite());
  EXPECT_TRUE(Only({1, INFINITY, 4}, /*announced=*/false).trailer.non_finite());
  EXPECT_TRUE(Only({NAN, 2, 4}, /*announced=*/false, /*loss_scale=*/8).trailer.non_finite());
}

TEST_F(LeaseSumTest, ARowMayOverflowAlone) {
  row_ = INFINITY;
  const LeaseResult skipped = Only({1, 2, 4}, /*announced=*/true, /*loss_scale=*/8);
  EXPECT_TRUE(skipped.trailer.overflow() && !skipped.trailer.non_finite() && skipped.rows.empty());
  EXPECT_TRUE(Only({1, 2, 4}, /*announced=*/false).trailer.non_finite());
}

}  // namespace
}  // namespace accrual

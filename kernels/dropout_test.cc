#include "kernels/dropout.h"

#include <gtest/gtest.h>

namespace accrual {
namespace {

TEST(DropoutTest, KeepsTheRightShareIndependently) {
  constexpr int kCount = 200'000;
  int kept = 0;
  int with_neighbour = 0;
  int with_other_layer = 0;
  int with_other_seed = 0;
  for (int i = 0; i < kCount; ++i) {
    if (!DropoutKeeps(1, 0, i, 0.3)) continue;
    ++kept;
    with_neighbour += DropoutKeeps(1, 0, i + 1, 0.3);
    with_other_layer += DropoutKeeps(1, 1, i, 0.3);
    with_other_seed += DropoutKeeps(2, 0, i, 0.3);
  }
  EXPECT_NEAR(kept, 0.7 * kCount, 1000);
  for (const int both : {with_neighbour, with_other_layer, with_other_seed}) {
    EXPECT_NEAR(both, 0.49 * kCount, 1000);
  }
}

}  // namespace
}  // namespace accrual

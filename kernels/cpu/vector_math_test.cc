#include "kernels/cpu/vector_math.h"

#include <hwy/targets.h>

#include <cmath>

#include "common/base/testing.h"

namespace accrual {
namespace {

std::vector<double> RunEverything() {
  constexpr size_t kCount = 3 * 4096 + 29;
  std::vector<double> results;
  // With `variant`, SGD is fused and Adam is AMSGrad.
  for (const auto& [rule, variant] : {std::pair{UpdateRule::kSgd, false},
                                      {UpdateRule::kSgd, true},
                                      {UpdateRule::kAdam, false},
                                      {UpdateRule::kAdam, true},
                                      {UpdateRule::kAdagrad, false},
                                      {UpdateRule::kRmsprop, false}}) {
    std::vector<float> weights = RandomFloats(kCount, 0);
    std::vector<std::vector<float>> state(kStateKinds, std::vector<float>(kCount));
    const OptimizerStep step{rule,  true, true, variant, variant, 0.1, 0.7, 0.01,
                             0.999, 0.9,  0.1,  0.99,    0.01,    1.3, 1e-8};
    for (uint64_t key = 1; key <= 5; ++key) {
      std::vector<float> gradient = RandomFloats(kCount, key);
      ScaleFloats(0.3, gradient.data(), gradient.data(), kCount);
      AddFloats(gradient.data(), 1, weights.data(), gradient.data(), kCount);
      results.push_back(L2Norm(gradient.data(), kCount));
      EXPECT_TRUE(UpdateWeights(step, {gradient.data(),
                                       weights.data(),
                                       weights.data(),
                                       {state[0].data(), state[1].data(), state[2].data()},
                                       kCount}));
    }
    results.insert(results.end(), weights.begin(), weights.end());
  }
  const std::vector<float> matrix = RandomFloats(size_t{300} * 41, 1);
  std::vector<float> product(size_t{41} * 41);
  MultiplyMatrices({41, 41, 300, false, false, 0.3}, matrix.data(), matrix.data(), product.data());
  results.insert(results.end(), product.begin(), product.end());
  MultiplyBySelf({41, 300, true, 0.7}, matrix.data(), product.data());
  results.insert(results.end(), product.begin(), product.end());
  return results;
}

TEST(VectorMathTest, EveryInstructionSetGivesTheSameBits) {
  const int64_t supported = hwy::SupportedTargets();
  const std::vector<double> expected = RunEverything();
  for (const int64_t target : {HWY_SSE2, HWY_AVX2, HWY_AVX3}) {
    if ((supported & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_TRUE(RunEverything() == expected) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(VectorMathTest, AnUpdateReportsWeightsThatAreNotFinite) {
  for (size_t at = 0; at < 19; ++at) {
    std::vector<float> gradient(19, 1);
    std::vector<float> weights(19, 1);
    gradient[at] = 3e38;
    EXPECT_FALSE(
        UpdateWeights({.rate = 10}, {gradient.data(), weights.data(), weights.data(), {}, 19}));
  }
}

TEST(VectorMathTest, ReluLetsNanThrough) {
  std::vector<float> values = {NAN, -1, 2};
  GateFloats(values.data(), values.data(), values.data(), values.size());
  EXPECT_THAT(values, testing::ElementsAre(testing::IsNan(), 0, 2));
}

}  // namespace
}  // namespace accrual

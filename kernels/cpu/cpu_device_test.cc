#include "kernels/cpu/cpu_device.h"

#include "kernels/conformance.h"

namespace accrual {
namespace {

INSTANTIATE_TEST_SUITE_P(
    Cpu, Conformance,
    testing::Values(DeviceUnderTest{"OneThread", [] { return MakeCpuDevice(1); }},
                    DeviceUnderTest{"TwoThreads", [] { return MakeCpuDevice(2); }}),
    testing::PrintToStringParamName());

TEST(CpuDeviceTest, FusesTheConvolutionsOfLeNet) {
  const Dims middle = {6, 28, 28};
  EXPECT_TRUE(MakeCpuDevice(1)->FusesPooling(
      {LayerKind::kConv2d, 64, {1, 28, 28}, middle, {{5, 5}, {1, 1}, {2, 2}}},
      {LayerKind::kMaxPool2d, 64, middle, {6, 14, 14}, {{2, 2}, {2, 2}, {0, 0}}}));
}

}  // namespace
}  // namespace accrual

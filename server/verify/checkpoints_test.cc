#include "server/verify/checkpoints.h"

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "server/checkpoint/fault_log.h"

namespace accrual {
namespace {

std::vector<std::string> DamageOf(const Disk& disk) {
  Findings findings(disk, nullptr);
  EXPECT_OK(VerifyCheckpoints(findings).status());
  EXPECT_OK(findings.refusal());
  return findings.Damage();
}

TEST(VerifyCheckpointsTest, NamesADamagedLogOfFaults) {
  MemoryDisk disk;
  EXPECT_THAT(DamageOf(disk), testing::IsEmpty());
  ASSERT_OK(FaultLog().Add(disk, {}));
  EXPECT_THAT(DamageOf(disk), testing::IsEmpty());
  ASSERT_OK(disk.Write(kFaultsFile, {R"({"faults": [)"}));
  EXPECT_THAT(DamageOf(disk),
              testing::ElementsAre(testing::StartsWith("out/checkpoints/faults.json is damaged")));
}

}  // namespace
}  // namespace accrual

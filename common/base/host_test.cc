#include "common/base/host.h"

#include <sched.h>

#include "common/base/testing.h"

namespace accrual {
namespace {

TEST(HostTest, TakesTheTightestQuotaOfACgroupAndItsAncestors) {
  const std::filesystem::path root = TestFolder();
  WriteTestFile(root / "proc/self/cgroup", "0::/pods/one\n");
  WriteTestFile(root / "sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root), std::nullopt);
  WriteTestFile(root / "sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
  WriteTestFile(root / "sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root), 2.5);
}

TEST(HostTest, ReadsAVersion1CgroupMountedAtTheTop) {
  const std::filesystem::path root = TestFolder();
  WriteTestFile(root / "proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
  WriteTestFile(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  WriteTestFile(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CgroupCpuQuota(root), std::nullopt);
  WriteTestFile(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(CgroupCpuQuota(root), 3);
}

TEST(HostTest, FollowsTheAffinity) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  EXPECT_EQ(UsableCpus(), 1);
}

TEST(HostTest, TakesTheTightestLimitOnMemory) {
  const std::filesystem::path root = TestFolder();
  WriteTestFile(root / "proc/self/cgroup", "0::/pods/one\n4:memory:/job\n");
  WriteTestFile(root / "sys/fs/cgroup/pods/one/memory.max", "max\n");
  EXPECT_GT(UsableMemory(root), 5000);
  WriteTestFile(root / "sys/fs/cgroup/pods/memory.max", "5000\n");
  EXPECT_EQ(UsableMemory(root), 5000);
  WriteTestFile(root / "sys/fs/cgroup/memory/job/memory.limit_in_bytes", "4000\n");
  EXPECT_EQ(UsableMemory(root), 4000);
}

}  // namespace
}  // namespace accrual

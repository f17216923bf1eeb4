#include "common/base/host.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_split.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

namespace accrual {
namespace {

// No limit is "max" in v2 and -1 in v1.
std::optional<double> QuotaOf(const std::filesystem::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

// The folders of the process's cgroup and its ancestors, for that controller.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root,
                                                 const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && !absl::c_linear_search(controllers, controller)) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (unified ? "" : controller);
    // A container may see the host's path here, with its own group mounted at the top.
    for (auto group = std::filesystem::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

std::optional<double> CgroupCpuQuota(const std::filesystem::path& root) {
  std::optional<double> tightest;
  for (const std::filesystem::path& folder : CgroupFolders(root, "cpu")) {
    if (const std::optional<double> quota = QuotaOf(folder))
      tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

size_t UsableMemory(const std::filesystem::path& root) {
  auto bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const std::filesystem::path& folder : CgroupFolders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (size_t limit = 0; std::ifstream(folder / file) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int UsableCpus() {
  std::array<cpu_set_t, 8> mask{};  // One set holds only 1,024 processors.
  int cpus = 1;
  if (sched_getaffinity(0, sizeof(mask), mask.data()) == 0) {
    cpus = CPU_COUNT_S(sizeof(mask), mask.data());
  }
  // Rounded down: a throttled lane would stall every round.
  if (const std::optional<double> quota = CgroupCpuQuota()) {
    cpus = static_cast<int>(std::clamp<double>(*quota, 1, cpus));
  }
  return cpus;
}

}  // namespace accrual

// The host's name, and the CPUs and memory available to this process.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace accrual {

std::string HostName();

// The cores that this process can keep busy: its affinity, limited by its cgroup's quota.
int UsableCpus();

// The tightest CPU quota, in cores, of the process's cgroup and its ancestors (v1 or v2).
// /proc and /sys are looked for under `root`.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root = "/");

// The bytes that this process may use: the host's, limited by its cgroups as above.
size_t UsableMemory(const std::filesystem::path& root = "/");

}  // namespace accrual

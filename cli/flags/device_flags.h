// What the commands that compute share.
#pragma once

#include <absl/status/statusor.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "worker/hardware.h"

namespace accrual {

struct DeviceFlags {
  std::string device = "auto";
  int threads = 1;
  std::string device_memory;
  std::string eviction = "lru";
  bool eager_free = false;
  bool sync_kernels = false;
  bool no_overlap = false;
  int nccl_timeout = 60;

  void AddTo(CLI::App& app);
  // The same flags, for a child process.
  std::vector<std::string> ToArguments() const;
};

// `transport` is "auto" or "grpc".
void AddTransportFlag(CLI::App& app, std::string& transport);
void AddDataRootFlag(CLI::App& app, std::optional<std::filesystem::path>& root);

// How much of the host a process takes.
struct HardwareShare {
  std::optional<int> lanes = std::nullopt;
  bool one_gpu = false;  // Even if --device lists several.
  // It is worker number `index` of `of` that share the host's cores and GPUs.
  int index = 0;
  int of = 1;
  // See CollectiveOptions.
  std::function<void(const absl::Status&)> on_failure = nullptr;
};

absl::StatusOr<Hardware> OpenHardware(const DeviceFlags& flags, const HardwareShare& share);

}  // namespace accrual

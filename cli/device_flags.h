// What the commands that compute share.
#pragma once

#include <absl/status/statusor.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace accrual {

struct DeviceFlags {
  std::string device = "auto";
  int threads = 1;

  void AddTo(CLI::App& app);
  // The same flags, for a child process.
  std::vector<std::string> ToArguments() const;
};

// One device for each lane. Without `lanes`, as many as there are cores for.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(const DeviceFlags& flags,
                                                                 std::optional<int> lanes);

void AddDataRootFlag(CLI::App& app, std::optional<std::filesystem::path>& root);

}  // namespace accrual

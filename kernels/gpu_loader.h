#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "kernels/gpu_platform.h"

namespace accrual {

// The plugin that lies beside this program.
std::filesystem::path DefaultGpuPlugin();

// The error names what is missing: the driver, the plugin, or a library that it needs.
absl::StatusOr<std::unique_ptr<GpuPlatform>> LoadGpuPlatform(const std::filesystem::path& plugin);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "worker/connection.h"

namespace accrual {

struct WorkerOptions {
  std::string name;
  std::optional<std::filesystem::path> data_root;
  CacheOptions cache;
};

// Works for the server, with a lane on each device, until the stream ends. Returns OK if the job
// has finished, kAborted if the server stopped it, and kUnavailable if the server was lost.
absl::Status RunWorker(Connection& connection, std::span<const std::unique_ptr<Device>> devices,
                       const WorkerOptions& options);

}  // namespace accrual

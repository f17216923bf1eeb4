#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "worker/connection.h"
#include "worker/hardware.h"

namespace accrual {

struct WorkerOptions {
  std::string name;
  std::optional<std::filesystem::path> data_root;
  // Called as soon as a device fails, before the clean-up, which a broken driver could stall.
  std::function<void(const absl::Status&)> on_failure;
};

// Works for the server until the stream ends. Returns OK if the job
// has finished, kAborted if the server stopped it, and kUnavailable if the server was lost.
absl::Status RunWorker(Connection& connection, const Hardware& hardware,
                       const WorkerOptions& options);

}  // namespace accrual

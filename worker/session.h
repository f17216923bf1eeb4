// A worker's work over one stream to shard 0.
#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "common/connection.h"
#include "common/dial.h"
#include "worker/engine.h"
#include "worker/hardware.h"

namespace accrual {

struct WorkerOptions {
  std::string name;
  std::optional<std::filesystem::path> data_root = {};
  // Called as soon as a device fails, before the clean-up, which a broken driver could stall.
  std::function<void(const absl::Status&)> on_failure = {};
  std::stop_token stop = {};
  DialOptions dial = {};  // For the followers.
  // Tell the server why the job cannot be taken on, unless the two have one log.
  bool explain_leaving = true;
  // See StallWatch.
  std::function<void(const std::string&)> on_hang = {};
};

// What a worker keeps from one session to the next.
struct WorkerMemory {
  std::unique_ptr<const Workload> workload;  // So that it need not read its data again.
  v1::Ready ready;
  uint64_t run = 0;  // See Hello.
};

struct SessionEnd {
  absl::Status status;  // OK if the job has finished.
  // The stream was lost, or the server ended it for now; a new one may do.
  bool retry = false;
  // It reached all the servers that it was to.
  bool connected = false;
};

SessionEnd RunSession(Connection& leader, const Hardware& hardware, const WorkerOptions& options,
                      WorkerMemory& memory);

}  // namespace accrual

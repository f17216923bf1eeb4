#pragma once

#include <absl/status/status.h>

#include <string>
#include <string_view>
#include <vector>

#include "launcher/console.h"

namespace accrual {

// The lines by which shard 0 reports its progress to the supervisor, over a pipe.
// Followed by its address, so that a server which replaces this one can take the same port.
inline constexpr std::string_view kMonitorMessage = "monitor ";
// It listens for the worker whose script will bring the job, and has no folder yet.
inline constexpr std::string_view kWaitingMessage = "waiting";
// It leads from now on. Followed by the output folder, in C's escapes.
inline constexpr std::string_view kListeningMessage = "listening ";
// The run is stored in its folder, and no longer waits for --min-workers.
inline constexpr std::string_view kStartedMessage = "started";
// After that: some worker has joined, and gets work.
inline constexpr std::string_view kWorkingMessage = "working";
// An external job has finished. The server runs until it is stopped, so that workers can still
// fetch the model.
inline constexpr std::string_view kFinishedMessage = "finished";

// The processes of a job on one host, by their arguments.
struct LaunchPlan {
  int servers = 1;
  int standbys = 0;  // Of each.
  std::vector<std::string> every_server;
  // The job and its folder. Once the run has started, the folder has both.
  std::vector<std::string> first_start;
  std::vector<std::vector<std::string>> workers;
  // If set, each worker is this program of the user's, in place of those arguments.
  std::vector<std::string> command;
  int max_restarts = 0;      // Of each process.
  double store_seconds = 0;  // How long its last uploads may wait.
  std::string monitor;       // Of shard 0.
};

// Runs them until shard 0 ends, restarts those that die, and leaves no process behind. It adds the
// flags that connect them.
absl::Status Supervise(const LaunchPlan& plan, Console& console);

}  // namespace accrual

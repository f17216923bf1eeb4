#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/server_flags.h"
#include "launcher/console.h"
#include "server/monitoring/metrics_watcher.h"
#include "server/rpc/event_loop.h"
#include "server/standby/takeover.h"

namespace accrual {

// The address with any wildcard host replaced, so that others can connect to it.
std::string Advertise(Address address);

void NotifySupervisor(const FileDescriptor& supervisor_pipe, std::string_view line);

// What `accrual server` runs on its event loop, one after another: it may wait for a script and
// stand by, and then it leads or follows.
class ServerRoles {
 public:
  // All of these must outlive it.
  struct Context {
    const ServerFlags& flags;
    const ListenOptions& listen;
    const FileDescriptor& supervisor_pipe;
    MetricsWatcher& watcher;
    EventLoop& loop;
    Console& console;
  };

  explicit ServerRoles(const Context& context) : context_(context), flags_(context.flags) {}

  // Listens until a worker's script has completed the job, and sets `out` to its folder.
  absl::Status AwaitScript(JobFile& job, std::filesystem::path& out);
  // Until it holds its shard's newest term. Returns false if the job has finished instead. If it
  // has the shard in memory, `job` becomes that shard's.
  absl::StatusOr<bool> StandBy(std::optional<CheckedJob>& job);
  absl::Status Lead(CheckedJob& job);
  absl::Status Follow(const std::optional<CheckedJob>& job);
  // Gives up any term, and returns the process's outcome.
  absl::Status Release(absl::Status outcome);

  // Those that the next role is to handle first.
  std::vector<Event>& waiting_events() { return events_; }

 private:
  // Only the first call does anything.
  absl::Status Listen();
  // Also tells workers where to find it.
  absl::Status ListenAsPrimary();
  v1::Report::Offer MakeOffer(const std::optional<CheckedJob>& job) const;
  Takeover TakeOver();
  absl::Status Run(StateMachine& machine);
  std::string ShowJob(const CheckedJob& job) const;
  absl::StatusOr<std::pair<v1::Graph, Checkpoint>> MakeModel(
      CheckedJob& job, const v1::Preprocessing& columns) const;
  void Notify(std::string_view line) const { NotifySupervisor(context_.supervisor_pipe, line); }

  const Context context_;
  const ServerFlags& flags_;
  std::optional<Address> bound_;
  std::shared_ptr<Terms> terms_;  // Once it listens.
  std::optional<Takeover> takeover_;
  std::vector<Event> events_;
};

}  // namespace accrual

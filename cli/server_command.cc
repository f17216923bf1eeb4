#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <utility>

#include "cli/command.h"
#include "cli/runs/uploads.h"
#include "cli/server_roles.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/tls.h"
#include "common/net/token_tls.h"
#include "launcher/signals.h"
#include "launcher/supervisor.h"
#include "server/monitoring/monitor.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Wait {
  std::string_view what;
  double seconds = 0;
  std::string_view remedy;
  std::vector<Event>* held = nullptr;  // Takes the events of streams.
};

// Repeats `attempt` while it returns kUnavailable. Meanwhile it answers the status requests in
// `events`, and an interrupt ends the wait.
template <typename Attempt>
auto Await(const ServerFlags& flags, const Wait& wait, BlockingQueue<Event>& events,
           Attempt attempt) -> decltype(attempt()) {
  const auto deadline = steady_clock::now() + Seconds(wait.seconds);
  for (bool first = true;; first = false) {
    auto result = attempt();
    if (!absl::IsUnavailable(result.status())) return result;
    const std::string_view cause = result.status().message();
    if (steady_clock::now() >= deadline) return BadInput(cause, "; ", wait.remedy);
    if (first) spdlog::info("{}; waiting up to {}", Printable(cause), FormatDuration(wait.seconds));
    const auto next = steady_clock::now() + std::chrono::milliseconds(250);
    while (steady_clock::now() < next) {
      Event event = events.PopUntil(next).value_or(event::Tick{});
      if (std::holds_alternative<event::Interrupt>(event)) return Interrupted();
      if (const auto* asked = std::get_if<event::Asked>(&event)) {
        asked->answer->set_state(absl::StrCat("waiting for ", wait.what));
        asked->answer->set_shard(flags.index());
        asked->answer->set_shards(flags.shards());
      } else if (wait.held != nullptr && !std::holds_alternative<event::Tick>(event)) {
        wait.held->push_back(std::move(event));
      }
    }
  }
}

// Returns how many connections fit, leaving file descriptors for checkpoints and other files.
int MakeRoomForConnections(int wanted) {
  constexpr rlim_t kForTheRest = 256;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  limit.rlim_cur = std::clamp<rlim_t>(wanted + kForTheRest, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t room = limit.rlim_cur - std::min(kForTheRest, limit.rlim_cur / 2);
  if (std::cmp_greater_equal(room, wanted)) return wanted;
  spdlog::info("`ulimit -Hn` leaves room for {} connections", room);
  return static_cast<int>(room);
}

// Refuses an address beyond loopback unless clients are authenticated.
absl::StatusOr<ListenOptions> PrepareToListen(const ServerFlags& flags, const Address& address,
                                              Credentials credentials,
                                              BlockingQueue<Event>& events) {
  const Wait wait = {"its own name", flags.connect_timeout,
                     "check --listen and --peers, or raise --connect-timeout"};
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> places,
                   Await(flags, wait, events, [&] { return Resolve(address); }));
  const bool loopback = std::ranges::all_of(places, &SocketAddress::IsLoopback);
  if (flags.credentials.insecure) {
    if (!credentials.GuardsEntry()) spdlog::warn("whoever can reach this port can join the job");
    if (credentials.certificate.empty() && !loopback) {
      spdlog::warn("under --insecure, traffic is not encrypted{}",
                   credentials.token.empty() ? "" : ", nor is the token");
    }
  } else if (!loopback && !credentials.GuardsEntry()) {
    return BadInput("anyone who can reach ", address.ToString(), " could join the job and change ",
                    "its model; give --token-file or --tls-client-ca (see docs/security.md), or ",
                    "--insecure on a network that you trust");
  } else {
    ASSIGN_OR_RETURN(credentials, CompleteServerCredentials(std::move(credentials)));
  }
  return ListenOptions{address, credentials, flags.serving.lease_seconds,
                       MakeRoomForConnections(flags.max_connections),
                       flags.serving.transport == "auto"};
}

// Null without --monitor.
absl::StatusOr<std::unique_ptr<Monitor>> OpenMonitor(const ServerFlags& flags, std::string token,
                                                     const FileDescriptor& supervisor_pipe,
                                                     BlockingQueue<Event>& events,
                                                     const MetricsWatcher& watcher) {
  if (flags.serving.monitor.empty()) return nullptr;
  ASSIGN_OR_RETURN(Address address, Annotate(ParseAddress(flags.serving.monitor), "--monitor"));
  ASSIGN_OR_RETURN(token, TokenOrDefault(flags.credentials, token));
  ASSIGN_OR_RETURN(const std::string key, PageKey(token));
  ASSIGN_OR_RETURN(std::unique_ptr<Monitor> monitor, StartMonitor(address, key, events, watcher));
  address.port = monitor->port();
  spdlog::info("monitor on http://{}{}", Printable(Advertise(address)),
               IsLoopbackHost(address.BareHost()) ? "" : " (`accrual status` prints its key)");
  NotifySupervisor(supervisor_pipe, absl::StrCat(kMonitorMessage, address.ToString()));
  return monitor;
}

// A standby takes its primary's shard, peers and folder, unless it was given its own.
absl::Status AskPrimary(const Credentials& credentials, BlockingQueue<Event>& events,
                        ServerFlags& flags) {
  if (flags.standby_for.empty() || (flags.shard && !flags.serving.out.empty()))
    return absl::OkStatus();
  const Wait wait = {"its primary", flags.connect_timeout,
                     "check --standby-for, or raise --connect-timeout"};
  ASSIGN_OR_RETURN(const v1::JobStatus primary,
                   Await(flags, wait, events, [&]() -> absl::StatusOr<v1::JobStatus> {
                     ASSIGN_OR_RETURN(v1::JobStatus status,
                                      FetchStatus(flags.standby_for, credentials, Seconds(2)));
                     if (!status.folder().empty()) return status;
                     return absl::UnavailableError("the primary has no output folder yet");
                   }));
  if (flags.serving.out.empty()) flags.serving.out = primary.folder();
  if (flags.shard || primary.peers().empty()) return absl::OkStatus();
  flags.shard = primary.shard();
  flags.peers.assign(primary.peers().begin(), primary.peers().end());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<CheckedJob>> LoadOwnJob(const ServerFlags& flags) {
  // A follower only checks its job against shard 0's, which under `train` is the same.
  if (flags.supervised && flags.index() > 0) {
    spdlog::set_level(spdlog::level::warn);
    return std::nullopt;
  }
  ASSIGN_OR_RETURN(CheckedJob job, LoadAndCheck(flags.job, /*skip_onnx=*/true));
  if (!flags.supervised && !job.file.incomplete && !job.file.job.training().has_slots()) {
    return BadInput(job.file.locations.Describe("training.slots"), ": is missing, and a ",
                    "server needs it; set it to the most devices that the job should use");
  }
  return job;
}

// Where two servers may hold a shard, a lock would not do: a frozen one keeps it for ever.
bool UsesTerms(const ServerFlags& flags, const Disk& disk, const std::filesystem::path& out) {
  return !flags.standby_for.empty() || IsBucket(out) || HasTerms(disk, flags.index());
}

struct Contender {
  const ServerFlags& flags;
  ServerRoles& roles;
  BlockingQueue<Event>& events;
  const Disk& disk;
  std::filesystem::path& out;  // The disk's.
  FileDescriptor& lock;
};

// Waits until this server is its shard's primary. Returns false if the job has finished instead.
absl::StatusOr<bool> TakeShard(const Contender& server, std::optional<CheckedJob>& job) {
  const ServerFlags& flags = server.flags;
  const auto uses_terms = [&] { return UsesTerms(flags, server.disk, server.out); };
  if (flags.index() == 0 && job && job->file.incomplete && (server.out.empty() || !uses_terms()))
    RETURN_IF_ERROR(server.roles.AwaitScript(job->file, server.out));
  const Wait wait = {"its folder", flags.lock_timeout, "stop it, or choose another with --out",
                     &server.roles.waiting_events()};
  // The lock's holder may get a standby meanwhile.
  ASSIGN_OR_RETURN(server.lock,
                   Await(flags, wait, server.events, [&]() -> absl::StatusOr<FileDescriptor> {
                     return uses_terms() ? FileDescriptor() : LockShard(server.out, flags.index());
                   }));
  return uses_terms() ? server.roles.StandBy(job) : true;
}

absl::Status Run(ServerFlags flags, Console& console) {
  ASSIGN_OR_RETURN(const Address address, flags.ListenAddress());
  // The rest is for the dense weights, and for checkpoints and messages on their way.
  ASSIGN_OR_RETURN(const size_t table_memory, flags.serving.TableMemory(0.75));
  const auto folder = std::make_shared<std::filesystem::path>(flags.serving.out);
  std::filesystem::path& out = *folder;
  ASSIGN_OR_RETURN(std::optional<CheckedJob> job, LoadOwnJob(flags));
  // Shard 0 may learn the folder from a script, and a standby from its primary.
  if (job && out.empty() && flags.standby_for.empty() &&
      (flags.index() > 0 || !job->file.incomplete))
    out = DefaultFolder(job->file.job);
  BlockingQueue<Event> events;
  const StopWatcher stop_watcher([&] { events.Push(event::Interrupt{}); }, flags.until_eof);
  const FileDescriptor supervisor_pipe(flags.supervisor_fd);
  const auto disk = std::make_unique<OutputFolder>(folder, flags.serving.bucket);
  FileDescriptor lock;  // It must outlast the watcher, which writes the last file.
  MetricsWatcher watcher(*disk);
  const bool is_standby = !flags.standby_for.empty();
  ASSIGN_OR_RETURN(
      const Credentials given,
      LoadServerCredentials(flags.credentials, /*follower=*/flags.index() > 0 || is_standby));
  std::unique_ptr<Monitor> monitor;
  const auto open_monitor = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(monitor, OpenMonitor(flags, given.token, supervisor_pipe, events, watcher));
    return absl::OkStatus();
  };
  // Under `train`, a shard's two servers have one address for it. Otherwise it comes before any
  // wait, so that probes are answered during it.
  const bool shares_monitor = flags.supervised && !out.empty() && UsesTerms(flags, *disk, out);
  if (!shares_monitor) RETURN_IF_ERROR(open_monitor());
  const absl::Cleanup release_monitor = [&] { events.Close(); };
  ASSIGN_OR_RETURN(ListenOptions listen, PrepareToListen(flags, address, given, events));
  RETURN_IF_ERROR(AskPrimary(listen.credentials, events, flags));
  if (is_standby) out = flags.serving.out;
  listen.complete_status = [&](v1::JobStatus& status) {
    if (monitor) status.set_monitor(monitor->url());
    std::error_code ignored;
    if (!out.empty())
      status.set_folder(IsBucket(out) ? out : std::filesystem::absolute(out, ignored));
    status.mutable_peers()->Assign(flags.peers.begin(), flags.peers.end());
  };
  EventLoop loop(*disk, events, table_memory);
  ServerRoles roles({flags, listen, supervisor_pipe, watcher, loop, console});
  bool has_led = false;
  absl::Status outcome = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const bool holds_shard,
                     TakeShard({flags, roles, events, *disk, out, lock}, job));
    if (!holds_shard) return absl::OkStatus();
    if (flags.index() > 0 || !job) return roles.Follow(job);
    if (const absl::Status status = shares_monitor ? open_monitor() : absl::OkStatus();
        !status.ok())
      spdlog::warn("{}", Printable(status.message()));
    has_led = true;
    if (!flags.serving.overwrite) RETURN_IF_ERROR(UploadKeptResults(*disk));
    if (job->file.incomplete && is_standby && disk->Has(kJobFile)) {
      ASSIGN_OR_RETURN(job, LoadAndCheck({disk->PathOf(kJobFile), {}}, /*skip_onnx=*/true));
    } else if (job->file.incomplete) {
      RETURN_IF_ERROR(roles.AwaitScript(job->file, out));
    }
    return roles.Lead(*job);
  }();
  outcome = roles.Release(EndUploads(*disk, loop.runtime(), watcher, has_led, outcome));
  return flags.supervised && absl::IsCancelled(outcome) ? absl::CancelledError("") : outcome;
}

}  // namespace

Command AddServer(CLI::App& app) {
  const auto flags = std::make_shared<ServerFlags>();
  CLI::App* command = app.add_subcommand("server", "Holds a job's model, and hands out its work");
  flags->AddTo(*command);
  return {command, [flags](Console& console) { return Run(*flags, console); }};
}

}  // namespace accrual

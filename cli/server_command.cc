#include <absl/cleanup/cleanup.h>
#include <absl/random/random.h>
#include <absl/strings/escaping.h>
#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <utility>

#include "cli/command.h"
#include "cli/flags/job_flags.h"
#include "cli/flags/server_flags.h"
#include "cli/flags/starting_point.h"
#include "cli/runs/run_report.h"
#include "cli/runs/uploads.h"
#include "common/base/blocking_queue.h"
#include "common/base/files.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/credentials.h"
#include "common/net/tls.h"
#include "common/net/token_tls.h"
#include "launcher/console.h"
#include "launcher/signals.h"
#include "launcher/supervisor.h"
#include "server/event.h"
#include "server/leader/leader.h"
#include "server/leader/script_waiter.h"
#include "server/monitoring/metrics_watcher.h"
#include "server/monitoring/monitor.h"
#include "server/monitoring/trace.h"
#include "server/output/run_folder.h"
#include "server/rpc/event_loop.h"
#include "server/rpc/grpc_server.h"
#include "server/schedule/shard_layout.h"
#include "server/shard/follower.h"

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

std::filesystem::path DefaultFolder(const v1::Job& job) {
  return std::filesystem::path("runs") / job.name();
}

// What a server has set up, whichever shard it is.
struct Server {
  const ServerFlags& flags;
  const ListenOptions& listen;
  const FileDescriptor& supervisor_pipe;
  MetricsWatcher& watcher;
  EventLoop& loop;
};

void NotifySupervisor(const FileDescriptor& supervisor_pipe, std::string_view line) {
  if (supervisor_pipe.valid())
    WriteAll(supervisor_pipe, absl::StrCat(line, "\n"), "").IgnoreError();
}

// The address with any wildcard host replaced, so that others can connect to it.
std::string Advertise(Address address) {
  if (address.IsWildcard()) address.host = HostName();
  return address.ToString();
}

// Returns the port.
absl::StatusOr<int> Listen(const Server& server) {
  Address address = server.listen.address;
  ASSIGN_OR_RETURN(address.port, server.loop.Listen(server.listen));
  spdlog::info("listening on {}{}", Printable(address.ToString()),
               server.listen.credentials.certificate.empty() ? "" : " with TLS");
  if (server.flags.listen.empty() && server.flags.peers.empty()) {
    spdlog::info("only this host can reach it; for others, add --listen '[::]:{}'", address.port);
  }
  if (!server.flags.address_file.empty()) {
    RETURN_IF_ERROR(WriteThrough(server.flags.address_file, Advertise(address) + "\n"));
  }
  return address.port;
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

absl::Status Follow(const Server& server, const std::optional<CheckedJob>& job) {
  const ServerFlags& flags = server.flags;
  EventLoop& loop = server.loop;
  ASSIGN_OR_RETURN(Address own, ParseAddress(flags.peers[flags.index()]));
  ASSIGN_OR_RETURN(const int port, Listen(server));
  if (own.port == 0) own.port = port;
  v1::Report::Offer offer;
  offer.set_index(flags.index());
  offer.set_count(flags.shards());
  offer.set_address(own.ToString());
  if (job && !job->file.incomplete) *offer.mutable_job() = job->file.job;
  Follower follower(offer, loop.runtime());
  loop.Follow(
      {{flags.peers.front(), {}}, Seconds(flags.connect_timeout), {server.listen.credentials}});
  absl::Status outcome = loop.Run(follower);
  loop.AnswerLatePeers(follower, Seconds(0));
  if (outcome.ok()) spdlog::info("the job has finished");
  return flags.supervised && absl::IsAborted(outcome) ? absl::OkStatus() : outcome;
}

void WarnOfUnevenShards(const CheckedJob& job, int count) {
  if (!job.graph.tables().empty()) return;  // Every server holds rows of those.
  const auto shards = CutShards(job.file.job.optimizer(), job.graph, count);
  if (std::ranges::any_of(shards, [](const v1::Shard& shard) { return SizeOf(shard) == 0; })) {
    spdlog::warn("the model has too few parts for {} servers, so some will hold nothing", count);
  }
}

// The previous server may have been killed after writing the summary but before the report.
void WriteMissingReport(const Disk& disk, MetricsWatcher& watcher) {
  const absl::StatusOr<Bytes> lines = disk.Read(kMetricsFile);
  if (lines.ok() && !disk.Has(kReportFile)) watcher.Add(std::string(lines->view), /*anew=*/true);
}

absl::Status PrintResult(const Disk& disk) {
  ASSIGN_OR_RETURN(const RunReport report, ReadRunReport(disk));
  std::cout << DescribeResult(report) << "model: " << Printable(disk.PathOf(kModelFile)) << "\n"
            << std::flush;
  return absl::OkStatus();
}

// Listens until a worker's script has completed the job. Returns the events for the leader.
absl::StatusOr<std::vector<Event>> AwaitScript(const Server& server, JobFile& job,
                                               std::filesystem::path& out) {
  const ServerFlags& flags = server.flags;
  RETURN_IF_ERROR(Listen(server).status());
  NotifySupervisor(server.supervisor_pipe, kWaitingMessage);
  if (!flags.supervised) spdlog::info("the first worker's script brings the job");
  const auto folder_of = [&](const v1::Job& whole, const std::string& wished) {
    if (!flags.serving.out.empty()) return flags.serving.out;
    return wished.empty() ? DefaultFolder(whole) : std::filesystem::path(wished);
  };
  const bool launched = flags.supervised || flags.until_eof;
  ScriptWaiter waiter(job, server.loop.runtime().clock,
                      {.default_slots = launched ? std::optional(flags.min_workers) : std::nullopt,
                       .open_folder =
                           [&](const auto&... place) {
                             return OpenFolder(folder_of(place...), flags.serving.bucket);
                           },
                       .overwrite = flags.serving.overwrite,
                       .worker_timeout = flags.worker_timeout,
                       .shards = flags.shards()});
  RETURN_IF_ERROR(server.loop.Run(waiter));
  out = folder_of(job.job, waiter.out());
  if (std::error_code ignored;
      !waiter.out().empty() &&
      std::filesystem::absolute(out, ignored) != std::filesystem::absolute(waiter.out(), ignored)) {
    spdlog::warn("--out {} wins over the script's {}", Printable(out.string()),
                 Printable(waiter.out()));
  }
  return waiter.TakeEvents();
}

// Puts the job's description on the live page, and returns it.
std::string ShowJob(const Server& server, const CheckedJob& job) {
  std::string description = DescribeJob(job.file.job, job.graph);
  const std::string name = Printable(job.file.job.name());
  server.watcher.SetJob(name, std::string(absl::StripPrefix(description, name + ": ")));
  return description;
}

// See LeaderOptions::make_model.
absl::StatusOr<std::pair<v1::Graph, Checkpoint>> MakeModel(const Server& server, CheckedJob& job,
                                                           const v1::Preprocessing& columns) {
  RETURN_IF_ERROR(FollowColumns(columns, job));
  ASSIGN_OR_RETURN(Checkpoint initial, InitialModel(job));
  spdlog::info("{}", ShowJob(server, job));
  WarnOfUnevenShards(job, server.flags.shards());
  return std::pair(job.graph, std::move(initial));
}

// With `earlier` events, it is listening already.
absl::Status Lead(const Server& server, CheckedJob& job, std::vector<Event> earlier,
                  Console& console) {
  const ServerFlags& flags = server.flags;
  EventLoop& loop = server.loop;
  const Disk& disk = loop.runtime().disk;
  ASSIGN_OR_RETURN(StartingPoint start,
                   FindStartingPoint(flags.serving, disk, flags.min_workers, job));
  const std::string description = ShowJob(server, job);
  RunWriter::Watchers watchers = {std::bind_front(&Console::ShowProgress, &console),
                                  std::bind_front(&MetricsWatcher::Add, &server.watcher)};
  std::unique_ptr<Trace> trace;
  if (!flags.serving.trace.empty() && !start.finished) {
    ASSIGN_OR_RETURN(
        trace, Annotate(Trace::Create(flags.serving.trace, /*resumed=*/!start.origin), "--trace"));
    watchers.on_span = std::bind_front(&Trace::Add, trace.get());
  }
  const bool external = IsExternal(job.file.job);
  bool listening = !earlier.empty();
  if (start.finished) {
    spdlog::info("this job has already finished in {}; --overwrite trains it again",
                 Printable(disk.PathOf("")));
    // For workers and followers that missed the end of the job before this server restarted.
    listening = listening || ((!flags.supervised || external) && Listen(server).ok());
    WriteMissingReport(disk, server.watcher);
  } else {
    spdlog::info("{}", description);
    if (!job.graph.nodes().empty()) WarnOfUnevenShards(job, flags.shards());
    if (!std::exchange(listening, true)) RETURN_IF_ERROR(Listen(server).status());
    NotifySupervisor(server.supervisor_pipe,
                     absl::StrCat(kListeningMessage, absl::CEscape(disk.PathOf(""))));
  }
  Leader leader(job.file.job, job.graph, loop.runtime(),
                {.shards = flags.shards(),
                 .min_workers = flags.min_workers,
                 .lease_seconds = flags.serving.lease_seconds,
                 .hang_timeout = flags.serving.hang_timeout,
                 .follower_timeout = flags.connect_timeout,
                 .worker_timeout = flags.worker_timeout,
                 .start_from = std::move(start.origin),
                 .start_constants = std::move(start.constants),
                 .new_run = absl::Uniform<uint64_t>(absl::BitGen()) | 1,
                 .overwrite = flags.serving.overwrite,
                 .finished = start.finished,
                 .make_model = std::bind_front(MakeModel, std::cref(server), std::ref(job)),
                 .on_started = [&] { NotifySupervisor(server.supervisor_pipe, kStartedMessage); },
                 .on_working = [&] { NotifySupervisor(server.supervisor_pipe, kWorkingMessage); },
                 .watchers = watchers});
  for (Event& event : std::exchange(earlier, {})) leader.Handle(std::move(event));
  absl::Status outcome = loop.Run(leader);
  console.HideProgress();
  Seconds linger(listening && !flags.supervised ? flags.linger : 0);
  if (flags.supervised && external && outcome.ok()) {
    NotifySupervisor(server.supervisor_pipe, kFinishedMessage);
    linger = std::chrono::years(1);
  }
  if (outcome.ok()) outcome = PrintResult(disk);
  loop.AnswerLatePeers(leader, linger);
  return outcome;
}

absl::Status Run(const ServerFlags& flags, Console& console) {
  ASSIGN_OR_RETURN(const Address address, flags.ListenAddress());
  // The rest is for the dense weights, and for checkpoints and messages on their way.
  ASSIGN_OR_RETURN(const size_t table_memory, flags.serving.TableMemory(0.75));
  const auto folder = std::make_shared<std::filesystem::path>(flags.serving.out);
  std::filesystem::path& out = *folder;
  std::optional<CheckedJob> job;
  // A follower only checks its job against shard 0's, which under `train` is the same.
  if (flags.supervised && flags.index() > 0) {
    spdlog::set_level(spdlog::level::warn);
  } else {
    ASSIGN_OR_RETURN(CheckedJob loaded, LoadAndCheck(flags.job, /*skip_onnx=*/true));
    if (!flags.supervised && !loaded.file.incomplete && !loaded.file.job.training().has_slots()) {
      return BadInput(loaded.file.locations.Describe("training.slots"), ": is missing, and a ",
                      "server needs it; set it to the most devices that the job should use");
    }
    if (out.empty()) out = DefaultFolder(loaded.file.job);
    job = std::move(loaded);
  }
  BlockingQueue<Event> events;
  const StopWatcher stop_watcher([&] { events.Push(event::Interrupt{}); }, flags.until_eof);
  const FileDescriptor supervisor_pipe(flags.supervisor_fd);
  const auto disk = std::make_unique<OutputFolder>(folder, flags.serving.bucket);
  FileDescriptor lock;  // It must outlast the watcher, which writes the last file.
  MetricsWatcher watcher(*disk);
  ASSIGN_OR_RETURN(const Credentials given,
                   LoadServerCredentials(flags.credentials, flags.index() > 0));
  // Before any wait, so that probes are answered during it.
  ASSIGN_OR_RETURN(const std::unique_ptr<Monitor> monitor,
                   OpenMonitor(flags, given.token, supervisor_pipe, events, watcher));
  const absl::Cleanup release_monitor = [&] { events.Close(); };
  ASSIGN_OR_RETURN(ListenOptions listen, PrepareToListen(flags, address, given, events));
  if (monitor) listen.page_url = monitor->url();
  EventLoop loop(*disk, events, table_memory);
  const Server server{flags, listen, supervisor_pipe, watcher, loop};
  absl::Status outcome = [&]() -> absl::Status {
    const bool leads = job && flags.index() == 0;
    std::vector<Event> earlier;
    if (leads && job->file.incomplete) {
      ASSIGN_OR_RETURN(earlier, AwaitScript(server, job->file, out));
    }
    const Wait wait = {"its folder", flags.lock_timeout, "stop it, or choose another with --out",
                       &earlier};
    if (!IsBucket(out)) {
      ASSIGN_OR_RETURN(lock,
                       Await(flags, wait, events, [&] { return LockShard(out, flags.index()); }));
    }
    if (leads && !flags.serving.overwrite) RETURN_IF_ERROR(UploadKeptResults(*disk));
    return leads ? Lead(server, *job, std::move(earlier), console) : Follow(server, job);
  }();
  outcome = EndUploads(*disk, loop.runtime(), watcher, flags.index() == 0, outcome);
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

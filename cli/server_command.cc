#include <absl/random/random.h>
#include <absl/strings/escaping.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <iostream>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/job_flags.h"
#include "cli/run_report.h"
#include "cli/server_news.h"
#include "cli/serving_flags.h"
#include "cli/signals.h"
#include "cli/starting_point.h"
#include "common/channel.h"
#include "common/host.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator.h"
#include "server/follower.h"
#include "server/layout.h"
#include "server/run_folder.h"
#include "server/runner.h"

namespace accrual {
namespace {

using Seconds = std::chrono::duration<double>;

struct Flags {
  JobFlags job;
  ServingFlags serving;
  std::string listen;
  std::filesystem::path address_file;
  std::optional<int> shard;
  std::vector<std::string> peers;
  int min_workers = 1;
  double linger = 2;
  double connect_timeout = 600;
  std::optional<double> worker_timeout;
  // Set by `train`, which gives the default number of slots, and tells the user of the job's end.
  bool supervised = false;
  int news_descriptor = -1;

  int index() const { return shard.value_or(0); }
  int shards() const { return std::max(1, static_cast<int>(peers.size())); }
};

absl::StatusOr<Address> ListenAddress(const Flags& flags) {
  for (const std::string& peer : flags.peers) {
    RETURN_IF_ERROR(Annotate(ParseAddress(peer).status(), "--peers"));
  }
  if (flags.shard.has_value() == flags.peers.empty() || flags.index() >= flags.shards() ||
      flags.shards() > kMaxShards) {
    return BadInput("give --peers with the addresses of all shards (at most ", kMaxShards,
                    "), and --shard with this one's place among them, from 0");
  }
  if (!flags.listen.empty()) return Annotate(ParseAddress(flags.listen), "--listen");
  return ParseAddress(flags.peers.empty() ? "127.0.0.1:7070" : flags.peers[flags.index()]);
}

absl::Status WriteAddressFile(const std::filesystem::path& path, const std::string& line) {
  std::error_code ignored;
  if (!std::filesystem::is_other(path, ignored) && !std::filesystem::is_symlink(path, ignored)) {
    return WriteFile(path, {line});
  }
  // A link, a pipe or a terminal is written through, not replaced.
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  return file.valid() ? WriteAll(file, line, path) : FileError(path, "open it");
}

// Returns the port.
absl::StatusOr<int> Listen(const Flags& flags, Address address, Runner& runner) {
  ASSIGN_OR_RETURN(address.port, runner.Listen(address, flags.serving.lease_seconds));
  spdlog::info("listening on {}", address.ToString());
  if (!address.host.starts_with("127.") && address.host != "localhost" && address.host != "[::1]") {
    spdlog::warn("traffic is not encrypted, and whoever can reach this port can join the job");
  }
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = HostName();
  if (!flags.address_file.empty()) {
    RETURN_IF_ERROR(WriteAddressFile(flags.address_file, address.ToString() + "\n"));
  }
  return address.port;
}

absl::Status Follow(const Flags& flags, const Address& address,
                    const std::optional<CheckedJob>& job, Runner& runner) {
  ASSIGN_OR_RETURN(Address own, ParseAddress(flags.peers[flags.index()]));
  ASSIGN_OR_RETURN(const int port, Listen(flags, address, runner));
  if (own.port == 0) own.port = port;
  v1::Report::Offer offer;
  offer.set_index(flags.index());
  offer.set_count(flags.shards());
  offer.set_address(own.ToString());
  if (job) *offer.mutable_job() = job->file.job;
  Follower follower(offer, runner.surroundings());
  runner.Follow({{flags.peers.front(), {}}, Seconds(flags.connect_timeout)});
  absl::Status outcome = runner.Run(follower, Seconds(0));
  if (outcome.ok()) spdlog::info("the job has finished");
  return flags.supervised && absl::IsAborted(outcome) ? absl::OkStatus() : outcome;
}

void WarnOfUnevenShards(const CheckedJob& job, int count) {
  const auto shards = CutShards(job.file.job.optimizer(), job.graph, count);
  if (std::ranges::any_of(shards, [](const v1::Shard& shard) { return SizeOf(shard) == 0; })) {
    spdlog::warn("the model has too few parts for {} servers, so some will hold nothing", count);
  }
}

absl::Status Lead(const Flags& flags, const Address& address, CheckedJob& job, Runner& runner,
                  Console& console) {
  const Disk& disk = runner.surroundings().disk;
  ASSIGN_OR_RETURN(StartingPoint start,
                   FindStartingPoint(flags.serving, disk, flags.min_workers, job));
  const FileDescriptor news(flags.news_descriptor);
  const auto tell = [&](std::string_view line) {
    if (news.valid()) WriteAll(news, absl::StrCat(line, "\n"), "").IgnoreError();
  };
  bool listening = false;
  if (start.finished) {
    spdlog::info("this job has already finished in {}; --overwrite trains it again",
                 Printable(disk.PathOf("")));
    // For workers and followers that were not told before this server's last end.
    listening = !flags.supervised && Listen(flags, address, runner).ok();
  } else {
    spdlog::info("{}", DescribeJob(job.file.job, job.graph));
    WarnOfUnevenShards(job, flags.shards());
    RETURN_IF_ERROR(Listen(flags, address, runner).status());
    listening = true;
    tell(absl::StrCat(kListeningNews, absl::CEscape(disk.PathOf(""))));
  }
  Coordinator coordinator(
      job.file.job, job.graph, runner.surroundings(),
      {.shards = flags.shards(),
       .min_workers = flags.min_workers,
       .lease_seconds = flags.serving.lease_seconds,
       .follower_timeout = flags.connect_timeout,
       .worker_timeout = flags.worker_timeout,
       .origin = std::move(start.origin),
       .new_run = absl::Uniform<uint64_t>(absl::BitGen()) | 1,
       .overwrite = flags.serving.overwrite,
       .finished = start.finished,
       .on_started = [&] { tell(kStartedNews); },
       .on_progress = [&](const Progress& progress) { console.ShowProgress(progress); }});
  const absl::Status outcome =
      runner.Run(coordinator, Seconds(listening && !flags.supervised ? flags.linger : 0));
  console.HideProgress();
  RETURN_IF_ERROR(outcome);
  ASSIGN_OR_RETURN(const RunReport report, ReadRunReport(disk.PathOf("")));
  std::cout << DescribeResult(report) << "model: " << Printable(disk.PathOf(kModelFile)) << "\n";
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags, Console& console) {
  ASSIGN_OR_RETURN(const Address address, ListenAddress(flags));
  std::filesystem::path out = flags.serving.out;
  std::optional<CheckedJob> job;
  // A follower only checks its job against shard 0's, which under `train` is the same.
  if (flags.supervised && flags.index() > 0) {
    spdlog::set_level(spdlog::level::warn);
  } else {
    ASSIGN_OR_RETURN(CheckedJob loaded, LoadAndCheck(flags.job));
    if (!flags.supervised && !loaded.file.job.training().has_slots()) {
      return BadInput(loaded.file.locations.Describe("training.slots"), ": is missing, and a ",
                      "server needs it; set it to the most devices that the job should use");
    }
    if (out.empty()) out = std::filesystem::path("runs") / loaded.file.job.name();
    job = std::move(loaded);
  }
  Mailbox<Event> events;
  const StopWatcher watcher([&] { events.Push(event::Interrupt{}); });
  ASSIGN_OR_RETURN(const FileDescriptor lock, LockShard(out, flags.index()));
  const std::unique_ptr<Disk> disk = OpenDisk(out);
  Runner runner(*disk, events);
  absl::Status outcome = job && flags.index() == 0 ? Lead(flags, address, *job, runner, console)
                                                   : Follow(flags, address, job, runner);
  return flags.supervised && absl::IsCancelled(outcome) ? absl::CancelledError("") : outcome;
}

}  // namespace

Command AddServer(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("server", "Holds a job's model, and hands out its work");
  const auto add_seconds = [&](const char* name, auto& value, const char* help) {
    return command->add_option(name, value, help)
        ->type_name("SECONDS")
        ->check(CLI::Range(0.0, 1e9).description(""));
  };
  flags->job.AddTo(*command);
  flags->serving.AddTo(*command);
  command
      ->add_option("--listen", flags->listen,
                   "Port 0 picks a free one (default: its own of the peers, or 127.0.0.1:7070)")
      ->type_name("HOST:PORT");
  command
      ->add_option("--address-file", flags->address_file, "Where to write the address for workers")
      ->type_name("FILE");
  command->add_option("--shard", flags->shard, "This server's place among the peers, from 0")
      ->check(CLI::NonNegativeNumber.description(""));
  command->add_option("--peers", flags->peers, "The addresses of all shards, in order")
      ->type_name("ADDR,ADDR,...")
      ->delimiter(',')
      ->allow_extra_args(false);
  command->add_option("--min-workers", flags->min_workers, "Waits for this many before it starts")
      ->check(CLI::Range(1, 65536))
      ->capture_default_str();
  add_seconds("--worker-timeout", flags->worker_timeout, "Gives up after so long with no worker");
  add_seconds("--connect-timeout", flags->connect_timeout, "How long to wait for other shards")
      ->capture_default_str();
  add_seconds("--linger", flags->linger, "How long it tells late workers that the job has ended")
      ->capture_default_str();
  command->add_flag("--supervised", flags->supervised)->group("");
  command->add_option("--news-descriptor", flags->news_descriptor)->group("");
  return {command, [flags](Console& console) { return Run(*flags, console); }};
}

}  // namespace accrual

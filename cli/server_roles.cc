#include "cli/server_roles.h"

#include <absl/random/random.h>
#include <absl/strings/escaping.h>
#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "cli/flags/starting_point.h"
#include "cli/runs/run_report.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "launcher/exit_code.h"
#include "launcher/supervisor.h"
#include "server/bucket/open_folder.h"
#include "server/follower/follower.h"
#include "server/leader/leader.h"
#include "server/leader/script_waiter.h"
#include "server/monitoring/trace.h"
#include "server/output/run_folder.h"
#include "server/schedule/shard_layout.h"
#include "server/standby/standby.h"

namespace accrual {
namespace {

using Seconds = std::chrono::duration<double>;

uint64_t DrawId() { return absl::Uniform<uint64_t>(absl::BitGen()) | 1; }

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

// The primary may have been killed after its summary, before it could tell its standby.
absl::StatusOr<StartingPoint> StartingPointOfStandby(const Disk& disk) {
  if (!disk.Has(kSummaryFile)) return StartingPoint{};
  ASSIGN_OR_RETURN(const std::optional<StoredRun> stored, FindStoredRun(disk));
  return StartingPoint{.finished = stored && stored->finished};
}

}  // namespace

std::string Advertise(Address address) {
  if (address.IsWildcard()) address.host = HostName();
  return address.ToString();
}

void NotifySupervisor(const FileDescriptor& supervisor_pipe, std::string_view line) {
  if (supervisor_pipe.valid())
    WriteAll(supervisor_pipe, absl::StrCat(line, "\n"), "").IgnoreError();
}

absl::Status ServerRoles::Listen() {
  if (bound_) return absl::OkStatus();
  Address address = context_.listen.address;
  ASSIGN_OR_RETURN(address.port, context_.loop.Listen(context_.listen));
  bound_ = address;
  spdlog::info("listening on {}{}", Printable(address.ToString()),
               context_.listen.credentials.certificate.empty() ? "" : " with TLS");
  if (flags_.listen.empty() && flags_.peers.empty()) {
    spdlog::info("only this host can reach it; for others, add --listen '[::]:{}'", address.port);
  }
  ASSIGN_OR_RETURN(Address own, flags_.OwnAddress());
  if (own.port == 0) own.port = address.port;
  v1::Term term;
  term.set_holder(DrawId());
  term.set_host(Printable(HostName()));
  term.set_address(Advertise(own));
  term.set_lease_seconds(flags_.serving.lease_seconds);
  terms_ = std::make_shared<Terms>(context_.loop.runtime(), flags_.index(), std::move(term));
  return absl::OkStatus();
}

absl::Status ServerRoles::ListenAsPrimary() {
  RETURN_IF_ERROR(Listen());
  if (flags_.address_file.empty() || !bound_) return absl::OkStatus();
  const std::string address =
      flags_.advertise.empty() ? Advertise(*bound_) : terms_->own().address();
  return WriteThrough(flags_.address_file, address + "\n");
}

v1::Report::Offer ServerRoles::MakeOffer(const std::optional<CheckedJob>& job) const {
  v1::Report::Offer offer;
  offer.set_index(flags_.index());
  offer.set_count(flags_.shards());
  offer.set_address(terms_->own().address());
  if (job && !job->file.incomplete) *offer.mutable_job() = job->file.job;
  return offer;
}

Takeover ServerRoles::TakeOver() {
  if (takeover_) return *std::move(takeover_);
  return terms_ ? Takeover{terms_} : Takeover::Alone(context_.loop.runtime(), flags_.index());
}

absl::Status ServerRoles::Run(StateMachine& machine) {
  for (Event& event : std::exchange(events_, {})) machine.Handle(std::move(event));
  return context_.loop.Run(machine);
}

absl::Status ServerRoles::AwaitScript(JobFile& job, std::filesystem::path& out) {
  RETURN_IF_ERROR(ListenAsPrimary());
  Notify(kWaitingMessage);
  if (!flags_.supervised) spdlog::info("the first worker's script brings the job");
  const auto folder_of = [&](const v1::Job& whole, const std::string& wished) {
    if (!flags_.serving.out.empty()) return flags_.serving.out;
    return wished.empty() ? DefaultFolder(whole) : std::filesystem::path(wished);
  };
  const bool launched = flags_.supervised || flags_.until_eof;
  ScriptWaiter waiter(job, context_.loop.runtime().clock,
                      {.default_slots = launched ? std::optional(flags_.min_workers) : std::nullopt,
                       .open_folder =
                           [&](const auto&... place) {
                             return OpenFolder(folder_of(place...), flags_.serving.bucket);
                           },
                       .overwrite = flags_.serving.overwrite,
                       .worker_timeout = flags_.worker_timeout,
                       .shards = flags_.shards()});
  RETURN_IF_ERROR(Run(waiter));
  events_ = waiter.TakeEvents();
  if (flags_.serving.out.empty()) out = folder_of(job.job, waiter.out());
  if (std::error_code ignored;
      !waiter.out().empty() &&
      std::filesystem::absolute(out, ignored) != std::filesystem::absolute(waiter.out(), ignored)) {
    spdlog::warn("--out {} wins over the script's {}", Printable(out.string()),
                 Printable(waiter.out()));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ServerRoles::StandBy(std::optional<CheckedJob>& job) {
  RETURN_IF_ERROR(Listen());
  EventLoop& loop = context_.loop;
  const Credentials& credentials = context_.listen.credentials;
  const bool can_dial = credentials.certificate.empty() || !credentials.server_authority.empty();
  Redialer redialer({flags_.standby_for, {}}, Redialer::kForEver, {credentials});
  Standby standby(loop.runtime(), terms_,
                  {.offer = MakeOffer(job),
                   .asked = !flags_.standby_for.empty(),
                   .overwrite = flags_.serving.overwrite,
                   .can_dial = can_dial,
                   .connect_timeout = flags_.connect_timeout,
                   .lock_timeout = flags_.lock_timeout,
                   .store_timeout = flags_.serving.bucket.timeout_seconds,
                   .dial = std::bind_front(&LearnedAddresses::Prefer, redialer.learned())});
  loop.Follow(std::move(redialer));
  const absl::Status outcome = Run(standby);
  takeover_ = standby.TakeOver();
  if (!takeover_) {
    loop.AnswerLatePeers(standby, Seconds(0));
    if (outcome.ok()) spdlog::info("the job has finished");
    if (!flags_.supervised || !absl::IsAborted(outcome)) RETURN_IF_ERROR(outcome);
    return false;
  }
  events_ = standby.TakeEvents();
  std::ranges::move(loop.StopFollowing(), std::back_inserter(events_));
  if (const Shard* shard = takeover_->shard.get()) {
    spdlog::info("took shard {} over at update {}", flags_.index(),
                 FormatCount(shard->position().version()));
    job = {{shard->start().job(), KeyLocations("the job"), {}}, shard->start().graph()};
  }
  return true;
}

absl::Status ServerRoles::Follow(const std::optional<CheckedJob>& job) {
  RETURN_IF_ERROR(ListenAsPrimary());
  EventLoop& loop = context_.loop;
  Takeover takeover = TakeOver();
  Redialer redialer({flags_.peers.front(), {}}, Seconds(flags_.connect_timeout),
                    {context_.listen.credentials});
  redialer.learned()->Prefer(takeover.leaders.standby());
  redialer.learned()->Prefer(takeover.leaders.primary());
  Follower follower(MakeOffer(job), loop.runtime(), std::move(takeover));
  loop.Follow(std::move(redialer));
  absl::Status outcome = Run(follower);
  loop.AnswerLatePeers(follower, Seconds(0));
  if (outcome.ok()) spdlog::info("the job has finished");
  return flags_.supervised && absl::IsAborted(outcome) ? absl::OkStatus() : outcome;
}

// Puts the job's description on the live page, and returns it.
std::string ServerRoles::ShowJob(const CheckedJob& job) const {
  std::string description = DescribeJob(job.file.job, job.graph);
  const std::string name = Printable(job.file.job.name());
  context_.watcher.SetJob(name, std::string(absl::StripPrefix(description, name + ": ")));
  return description;
}

// See LeaderOptions::make_model.
absl::StatusOr<std::pair<v1::Graph, Checkpoint>> ServerRoles::MakeModel(
    CheckedJob& job, const v1::Preprocessing& columns) const {
  RETURN_IF_ERROR(FollowColumns(columns, job));
  ASSIGN_OR_RETURN(Checkpoint initial, InitialModel(job));
  spdlog::info("{}", ShowJob(job));
  WarnOfUnevenShards(job, flags_.shards());
  return std::pair(job.graph, std::move(initial));
}

absl::Status ServerRoles::Lead(CheckedJob& job) {
  EventLoop& loop = context_.loop;
  const Disk& disk = loop.runtime().disk;
  ASSIGN_OR_RETURN(StartingPoint start,
                   takeover_ && takeover_->shard
                       ? StartingPointOfStandby(disk)
                       : FindStartingPoint(flags_.serving, disk, flags_.min_workers, job));
  const std::string description = ShowJob(job);
  RunWriter::Watchers watchers = {std::bind_front(&Console::ShowProgress, &context_.console),
                                  std::bind_front(&MetricsWatcher::Add, &context_.watcher)};
  std::unique_ptr<Trace> trace;
  if (!flags_.serving.trace.empty() && !start.finished) {
    ASSIGN_OR_RETURN(
        trace, Annotate(Trace::Create(flags_.serving.trace, /*resumed=*/!start.origin), "--trace"));
    watchers.on_span = std::bind_front(&Trace::Add, trace.get());
  }
  const bool external = IsExternal(job.file.job);
  if (start.finished) {
    spdlog::info("this job has already finished in {}; --overwrite trains it again",
                 Printable(disk.PathOf("")));
    // For workers and followers that missed the end of the job before this server restarted.
    if (!flags_.supervised || external) ListenAsPrimary().IgnoreError();
    WriteMissingReport(disk, context_.watcher);
  } else {
    spdlog::info("{}", description);
    if (!job.graph.nodes().empty()) WarnOfUnevenShards(job, flags_.shards());
    RETURN_IF_ERROR(ListenAsPrimary());
    Notify(absl::StrCat(kListeningMessage, absl::CEscape(disk.PathOf(""))));
  }
  Leader leader(job.file.job, job.graph, loop.runtime(),
                {.shards = flags_.shards(),
                 .min_workers = flags_.min_workers,
                 .lease_seconds = flags_.serving.lease_seconds,
                 .hang_timeout = flags_.serving.hang_timeout,
                 .follower_timeout = flags_.connect_timeout,
                 .worker_timeout = flags_.worker_timeout,
                 .start_from = std::move(start.origin),
                 .start_constants = std::move(start.constants),
                 .new_run = DrawId(),
                 .overwrite = flags_.serving.overwrite,
                 .finished = start.finished,
                 .make_model = std::bind_front(&ServerRoles::MakeModel, this, std::ref(job)),
                 .on_started = [&] { Notify(kStartedMessage); },
                 .on_working = [&] { Notify(kWorkingMessage); },
                 .watchers = watchers},
                TakeOver());
  absl::Status outcome = Run(leader);
  context_.console.HideProgress();
  Seconds linger(bound_ && !flags_.supervised ? flags_.linger : 0);
  if (flags_.supervised && external && outcome.ok()) {
    Notify(kFinishedMessage);
    linger = std::chrono::years(1);
  }
  if (outcome.ok()) outcome = PrintResult(disk);
  // Its peers should find the new primary, and its replacement its port.
  if (terms_ && terms_->view().lost) linger = {};
  loop.AnswerLatePeers(leader, linger);
  return outcome;
}

absl::Status ServerRoles::Release(absl::Status outcome) {
  if (!terms_ || !terms_->Release() || outcome.ok() || absl::IsCancelled(outcome)) return outcome;
  return WithExitCode(
      absl::UnavailableError(absl::StrCat("another server has taken shard ", flags_.index(),
                                          " over; started again, this one becomes its standby")),
      kExitReplaced);
}

}  // namespace accrual

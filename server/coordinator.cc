#include "server/coordinator.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/job.h"
#include "common/preprocessing.h"
#include "common/status.h"
#include "common/text.h"
#include "server/admission.h"
#include "server/layout.h"
#include "server/model_info.h"
#include "server/origin.h"
#include "server/recovery.h"
#include "server/run_folder.h"

namespace accrual {

Coordinator::Coordinator(const v1::Job& job, v1::Graph graph, const Surroundings& surroundings,
                         CoordinatorOptions options)
    : job_(job),
      graph_(std::move(graph)),
      surroundings_(surroundings),
      options_(std::move(options)),
      keeper_(surroundings, 0, options_.shards),
      hangs_(roster_, options_.hang_timeout),
      followers_(options_.shards),
      reception_({job_, graph_, shards_, options_.origin, roster_, hangs_, followers_,
                  options_.lease_seconds,
                  options_.origin
                      ? kPreprocessingVersion
                      : PreprocessingVersion(surroundings.disk).value_or(kPreprocessingVersion)}),
      delivery_(surroundings.disk),
      had_followers_at_(surroundings.clock()),
      had_workers_at_(surroundings.clock()),
      outcome_(options_.finished ? std::optional(absl::OkStatus()) : std::nullopt) {}

void Coordinator::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) return AfterTheEnd(event);
  std::visit(absl::Overload{
                 [&](event::Received& received) {
                   if (const absl::Status fault = OnMessage(received); !fault.ok()) {
                     Part(*received.link, fault);
                   }
                 },
                 [&](event::Left& left) { Part(*left.link, left.reason); },
                 [&](event::Saved& saved) {
                   if (phase_ != Phase::kRunning) return;
                   training_->OnSaved(saved.file, std::string(saved.status.message()));
                 },
                 [&](event::Tick&) { OnTick(); },
                 [&](event::Interrupt&) { Stop(Interrupted()); },
                 [](auto&) {},
             },
             event);
  if (!outcome_ && !hangs_.failure().ok()) Stop(hangs_.failure());
  if (outcome_) return;
  if (const absl::Status status = Advance(); !status.ok()) End(status);
}

void Coordinator::AfterTheEnd(const Event& event) {
  if (const auto* left = std::get_if<event::Left>(&event)) delivery_.OnLeft(*left->link);
  const auto* late = std::get_if<event::Received>(&event);
  if (late == nullptr) return;
  if (farewell_.ok() && late->message.hello().external()) {
    const absl::Status refusal = CheckKind(job_, late->message.hello());
    return refusal.ok() ? delivery_.Send(*late->link) : late->link->Close(refusal);
  }
  late->link->Close(farewell_);
}

absl::Status Coordinator::OnMessage(event::Received& received) {
  const v1::ClientMessage& message = received.message;
  const std::optional<int> shard = followers_.IndexOf(received.link.get());
  std::optional<WorkerId> id = roster_.IdOf(received.link.get());
  if (message.has_hello() == (shard || id))
    return Violation("a stream must start with Hello, once");
  if (shard) return OnReport(*shard, message.report());
  if (message.has_hello() && message.report().has_offer()) {
    absl::Status refusal = CheckProtocol(message.hello());
    if (refusal.ok()) refusal = OnOffer(received.link, message.report().offer());
    if (!refusal.ok() && !IsLoss(refusal)) {
      spdlog::warn("a server was refused as a shard: {}", Printable(refusal.message()));
    }
    return refusal;
  }
  if (!id) {
    ASSIGN_OR_RETURN(id, reception_.Welcome(received.link, message.hello()));
  }
  return reception_.OnMessage(*id, received);
}

absl::Status Coordinator::OnOffer(const std::shared_ptr<Link>& link,
                                  const v1::Report::Offer& offer) {
  const int index = offer.index();
  RETURN_IF_ERROR(CheckOffer(job_, options_.shards, offer));
  if (const auto old = followers_.members().find(index); old != followers_.members().end()) {
    // Either may be of a process that is dead, so the newcomer tries again until that shows.
    return absl::UnavailableError(
        absl::StrCat("shard ", index, " is already served at ", old->second.offer.address()));
  }
  followers_.members()[index] = {link, offer};
  link->Send({}, {});  // Shows that it has found shard 0.
  spdlog::info("shard {} joined from {}", index, Printable(offer.address()));
  return absl::OkStatus();
}

absl::Status Coordinator::OnReport(int shard, const v1::Report& report) {
  Followers::Member& member = followers_.members().at(shard);
  if (report.has_stopping()) {
    if (phase_ != Phase::kRunning) return absl::UnavailableError("it was interrupted");
    spdlog::info("shard {} was interrupted; writing a checkpoint", shard);
    rollback_cause_ = absl::StrCat("shard ", shard, " was interrupted");
    training_->Halt();
  } else if (report.has_started()) {
    member.started = phase_ == Phase::kStarting && report.started() == training_->incarnation();
  } else if (phase_ != Phase::kRunning) {
    return absl::OkStatus();  // A checkpoint from before the rollback.
  } else if (report.has_joined()) {
    reception_.OnJoined(shard, report.joined());
  } else if (report.has_lost()) {
    const v1::Report::Lost& lost = report.lost();
    reception_.Drop(lost.worker(), Annotate(absl::Status(static_cast<absl::StatusCode>(lost.code()),
                                                         lost.reason()),
                                            absl::StrCat("on shard ", shard)));
  } else {
    return training_->OnReport(shard, report);
  }
  return absl::OkStatus();
}

void Coordinator::Part(Link& link, const absl::Status& reason) {
  if (const std::optional<WorkerId> id = roster_.IdOf(&link)) return reception_.Drop(*id, reason);
  const std::optional<int> shard = followers_.IndexOf(&link);
  if (!shard) return link.Close(reason);
  spdlog::warn("shard {} was lost{}{}; the job goes on from a checkpoint when it is back", *shard,
               reason.ok() ? "" : ": ", Printable(reason.message()));
  followers_.Remove(*shard, reason.ok() ? absl::UnavailableError("it was lost") : reason);
  if (phase_ == Phase::kWaiting) return;
  rollback_cause_ = absl::StrCat("shard ", *shard, " was lost");
  RollBack();
}

void Coordinator::OnTick() {
  const double now = surroundings_.clock();
  for (const WorkerId id : roster_.Expired(now, options_.lease_seconds)) {
    reception_.Drop(id, LeaseExpired(options_.lease_seconds));
  }
  for (const WorkerId id : hangs_.Tick(now)) reception_.Drop(id, absl::OkStatus());
  if (phase_ == Phase::kRunning) training_->OnTick();
  if (followers_.complete()) had_followers_at_ = now;
  if (!followers_.complete() || (phase_ == Phase::kRunning && training_->workers() > 0)) {
    had_workers_at_ = now;
  }
  if (now - had_followers_at_ > options_.follower_timeout) {
    Stop(absl::DeadlineExceededError(
        absl::StrCat("gave up after ", FormatDuration(options_.follower_timeout), " of ", State(),
                     "; check their logs and --peers, or raise --connect-timeout")));
  } else if (options_.worker_timeout && now - had_workers_at_ > *options_.worker_timeout) {
    Stop(absl::DeadlineExceededError(absl::StrCat("there was no worker for ",
                                                  FormatDuration(*options_.worker_timeout),
                                                  "; start some, or raise --worker-timeout")));
  }
}

absl::Status Coordinator::Advance() {
  if (phase_ == Phase::kWaiting && followers_.complete()) RETURN_IF_ERROR(Start());
  if (phase_ == Phase::kStarting &&
      std::ranges::all_of(followers_.members(), [](auto& entry) { return entry.second.started; })) {
    RETURN_IF_ERROR(Launch());
  }
  return phase_ == Phase::kRunning ? Train() : absl::OkStatus();
}

absl::Status Coordinator::Start() {
  Roster::Peer* founder = nullptr;
  if (options_.origin) {
    if (!options_.overwrite) RETURN_IF_ERROR(CheckFollowersAreNew(followers_, surroundings_.disk));
    founder = reception_.Founder();
    if (founder == nullptr) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const v1::Holdings own, keeper_.Holdings());
  const int64_t incarnation = NextIncarnation(own, followers_);
  std::optional<Checkpoint> origin = std::exchange(options_.origin, std::nullopt);
  fresh_ = origin.has_value();
  if (origin) RETURN_IF_ERROR(WriteOrigin(*std::move(origin), *founder, incarnation));
  return Resume(incarnation);
}

absl::Status Coordinator::WriteOrigin(Checkpoint source, Roster::Peer& founder,
                                      int64_t incarnation) {
  const v1::Ready first = founder.ready.value_or(v1::Ready());
  if (IsExternal(job_)) graph_ = founder.graph;
  if (std::exchange(founder.asked, false)) {
    source = FromWeights(std::exchange(founder.initial_weights, {}));
    spdlog::info("{} registered a model of {} tensors", founder.name,
                 FormatCount(graph_.parameters_size()));
  }
  if (source.manifest.has_job()) {
    RETURN_IF_ERROR(
        CheckSameMeaning(source.manifest.record().preprocessing(), first.preprocessing()));
  }
  Checkpoint origin = MakeOrigin(std::move(source), job_, graph_, first);
  origin.manifest.set_run(options_.new_run);
  origin.manifest.set_incarnation(incarnation);
  RETURN_IF_ERROR(ClearFolder(surroundings_.disk));
  return WriteCheckpoint(surroundings_.disk, std::move(origin));
}

absl::Status Coordinator::Resume(int64_t incarnation) {
  ASSIGN_OR_RETURN(std::optional<Recovery> recovery,
                   Recover(keeper_.store(), followers_, options_.overwrite && !started_));
  if (!recovery) return absl::OkStatus();
  v1::Manifest& manifest = recovery->checkpoint.manifest;
  if (!fresh_) {
    RETURN_IF_ERROR(CheckSameJob(surroundings_.disk, manifest.job(), job_));
    for (const auto& [index, member] : followers_.members()) {
      if (member.offer.holdings().incarnation() > 0) continue;
      spdlog::warn("shard {} has no state of its own, and gets it from shard 0's files", index);
    }
    NoteRaisedEpochs(job_, manifest);
  }
  if (IsExternal(job_)) graph_ = manifest.graph();
  if (manifest.graph().size() != graph_.size()) {
    return absl::InternalError(
        "the checkpoint lays its parameters out in another way than this release");
  }
  shards_ = CutShards(job_.optimizer(), graph_, options_.shards);
  epochs_before_ = manifest.job().training().epochs();
  job_changed_ = HoldsOtherText(surroundings_.disk, job_);
  keeper_.Enter(manifest.run(), incarnation);
  manifest.set_incarnation(incarnation);
  *manifest.mutable_job() = job_;
  *manifest.mutable_graph() = graph_;
  *manifest.mutable_shard() = shards_.front();

  std::vector<CheckpointId> kept = recovery->kept;
  training_.reset();
  training_ = std::make_unique<Training>(
      Training::Context{job_, graph_, surroundings_, keeper_, roster_, followers_,
                        options_.watchers, hangs_},
      Distribute(*std::move(recovery), options_.lease_seconds, shards_, followers_), shards_,
      std::move(kept));
  launched_ = false;
  phase_ = Phase::kStarting;
  return absl::OkStatus();
}

absl::Status Coordinator::Launch() {
  // A job with the wrong paths must leave the folder as it was.
  if (job_changed_ && !reception_.AnyFits(*training_)) return absl::OkStatus();
  RETURN_IF_ERROR(ReopenFolder(surroundings_.disk, job_, epochs_before_));
  RETURN_IF_ERROR(WriteModelInfo(surroundings_.disk, job_, graph_,
                                 training_->recorder().record().preprocessing()));
  if (!fresh_)
    spdlog::info("resuming from the checkpoint of update {}", FormatCount(training_->version()));
  training_->recorder().Begin(training_->incarnation(), rollback_cause_);
  phase_ = Phase::kRunning;
  launched_ = true;
  reception_.Open(*training_);
  return absl::OkStatus();
}

absl::Status Coordinator::Train() {
  if (!started_ && (training_->version() > 0 || training_->workers() >= options_.min_workers)) {
    started_ = true;
    if (options_.on_started) options_.on_started();
  }
  if (started_) training_->Open();
  if (started_ && training_->workers() > 0 && options_.on_working) {
    std::exchange(options_.on_working, nullptr)();
  }
  std::vector<Training::Fault> faults = training_->TakeFaults();
  do {
    for (const auto& [id, fault] : faults) reception_.Drop(id, fault);
    RETURN_IF_ERROR(training_->Advance());
    faults = training_->TakeFaults();
  } while (!faults.empty());
  if (training_->result()) {
    End(absl::OkStatus());
  } else if (training_->halted()) {
    RollBack();
  }
  return absl::OkStatus();
}

// Everyone dials again, the followers with what they now hold.
void Coordinator::RollBack() {
  if (stop_) return End(*stop_);
  const absl::Status reason = absl::UnavailableError("the job returns to a checkpoint");
  followers_.RemoveAll(reason);
  reception_.Close(reason);
  training_->recorder().PauseTraining();
  phase_ = Phase::kWaiting;
}

void Coordinator::Stop(const absl::Status& reason) {
  if (phase_ != Phase::kRunning) return End(reason);
  if (!stop_) stop_ = reason;
  training_->Halt();
}

void Coordinator::End(absl::Status outcome) {
  // Before the launch, the folder still belongs to whatever ran there last.
  if (launched_) outcome = training_->End(outcome);
  // Where the trouble is this server's alone, the others wait for it to come back.
  const bool job_failed =
      phase_ == Phase::kRunning && !absl::IsCancelled(outcome) && !absl::IsUnavailable(outcome);
  if (!outcome.ok()) {
    farewell_ = job_failed ? absl::AbortedError(outcome.message())
                           : absl::UnavailableError(outcome.message());
  }
  outcome_ = outcome;
  if (outcome.ok() && IsExternal(job_)) {
    for (const auto& [id, peer] : roster_.peers()) delivery_.Send(*peer.link);
  }
  roster_.RemoveAll(farewell_);
  followers_.RemoveAll(farewell_);
}

std::string Coordinator::State() const {
  if (outcome_) return outcome_->ok() ? "finished" : "stopped";
  if (!followers_.complete()) {
    std::vector<int> missing;
    for (int index = 1; index < options_.shards; ++index) {
      if (!followers_.members().contains(index)) missing.push_back(index);
    }
    return "waiting for shard(s) " + absl::StrJoin(missing, ", ");
  }
  if (phase_ == Phase::kStarting && !job_changed_) return "loading a checkpoint";
  if (stop_) return "stopping";
  return phase_ == Phase::kRunning && started_ && training_->workers() > 0 ? hangs_.State()
                                                                           : "waiting for workers";
}

void Coordinator::Describe(v1::JobStatus& status) {
  status.set_name(job_.name());
  status.set_state(State());
  status.set_shards(options_.shards);
  status.set_epochs(job_.training().epochs());
  for (const auto& [id, peer] : roster_.peers()) {
    v1::JobStatus::Worker& worker = *status.add_workers();
    worker.set_id(id);
    worker.set_name(peer.name);
    worker.set_lanes(peer.ready ? peer.ready->lanes() : 0);
    worker.set_seconds_since_contact(peer.silent_seconds);
    worker.set_seconds_stalled(hangs_.SecondsStalled(id));
  }
  if (training_) training_->Describe(status);
}

}  // namespace accrual

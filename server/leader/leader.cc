#include "server/leader/leader.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "server/leader/final_model.h"
#include "server/leader/join_checks.h"
#include "server/leader/recovery.h"
#include "server/output/run_folder.h"

namespace accrual {

Leader::Leader(const v1::Job& job, v1::Graph graph, const Runtime& runtime, LeaderOptions options,
               Takeover takeover)
    : job_(job),
      runtime_(runtime),
      options_(std::move(options)),
      terms_(takeover.terms),
      hangs_(workers_, options_.hang_timeout),
      followers_(options_.shards),
      incarnations_({job_, runtime_, options_, workers_, hangs_, followers_, standby_},
                    std::move(graph), std::move(takeover)),
      standby_(0, options_.shards, *terms_, workers_,
               [this](bool whole) { return rounds().RecordForStandby(whole); }),
      sessions_({job_, incarnations_.graph(), incarnations_.constants(), incarnations_.shards(),
                 options_.start_from, workers_, hangs_, followers_, incarnations_.faults(),
                 options_.lease_seconds, incarnations_.Preprocessing()}),
      had_followers_at_(runtime.clock()),
      had_workers_at_(runtime.clock()),
      outcome_(options_.finished ? std::optional(absl::OkStatus()) : std::nullopt) {
  if (outcome_) return;
  if (const absl::Status status = incarnations_.OpenFolder(); !status.ok()) End(status);
}

void Leader::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) return HandleAfterEnd(event);
  std::visit(absl::Overload{
                 [&](event::Received& received) {
                   if (const absl::Status fault = OnMessage(received); !fault.ok()) {
                     Disconnect(*received.stream, fault);
                   }
                 },
                 [&](event::Partial& partial) {
                   if (phase_ == Phase::kRunning) rounds().OnPartial(partial);
                 },
                 [&](event::Left& left) { Disconnect(*left.stream, left.reason); },
                 [&](event::Saved& saved) {
                   if (phase_ != Phase::kRunning) return;
                   rounds().OnSaved(saved.file, std::string(saved.status.message()));
                 },
                 [](event::Done& done) { done.then(); },
                 [&](event::Tick&) { OnTick(); },
                 [&](event::Interrupt&) { Stop(Interrupted()); },
                 [](auto&) {},
             },
             event);
  if (!outcome_ && !hangs_.failure().ok()) Stop(hangs_.failure());
  if (!outcome_) AdvanceStandby();
  if (outcome_) return;
  if (const absl::Status status = Advance(); !status.ok()) End(status);
}

void Leader::AdvanceStandby() {
  if (!standby_.standing().ok()) return End(standby_.standing());
  if (standby_.paired()) incarnations_.HoldAll();
  if (incarnations_.holds_all() && phase_ == Phase::kRunning) rounds().HoldAll();
  standby_.Advance();
  if (!standby_.paired()) return;
  const std::string address = standby_.Describe().address();
  if (leaders_ && leaders_->standby() == address) return;
  leaders_.emplace().set_primary(terms_->own().address());
  leaders_->set_standby(address);
  for (const auto& [id, peer] : workers_.peers()) SendLeaders(*peer.stream);
  for (const auto& [index, member] : followers_.members()) SendLeaders(*member.stream);
}

void Leader::SendLeaders(PeerStream& stream) const {
  if (!leaders_) return;
  v1::ServerMessage message;
  *message.mutable_leaders() = *leaders_;
  stream.Send(std::move(message), {});
}

void Leader::HandleAfterEnd(const Event& event) {
  if (const auto* left = std::get_if<event::Left>(&event))
    receiving_model_.erase(left->stream.get());
  const auto* late = std::get_if<event::Received>(&event);
  if (late == nullptr) return;
  if (peer_outcome_.ok() && late->message.hello().external()) {
    const absl::Status refusal = CheckKind(job_, late->message.hello());
    return refusal.ok() ? SendModel(*late->stream, /*has_constants=*/false)
                        : late->stream->Close(refusal);
  }
  late->stream->Close(peer_outcome_);
}

absl::Status Leader::OnMessage(event::Received& received) {
  const v1::ClientMessage& message = received.message;
  if (standby_.Owns(received.stream.get())) return standby_.OnReport(message.report());
  const std::optional<int> shard = followers_.IndexOf(received.stream.get());
  std::optional<WorkerId> id = workers_.IdOf(received.stream.get());
  if (message.has_hello() == (shard || id))
    return Violation("a stream must start with Hello, once");
  if (shard) return OnReport(*shard, message.report());
  if (message.has_hello() && message.report().has_offer()) {
    absl::Status refusal = CheckProtocol(message.hello());
    if (refusal.ok()) refusal = OnOffer(received.stream, message.report().offer());
    if (!refusal.ok() && !IsLoss(refusal)) {
      spdlog::warn("a server was refused as a shard: {}", Printable(refusal.message()));
    }
    return refusal;
  }
  if (!id && message.hello().watch()) {  // It was meant for the standby that this server was.
    received.stream->Close(absl::OkStatus());
    return absl::OkStatus();
  }
  if (!id) {
    ASSIGN_OR_RETURN(id, sessions_.Welcome(received.stream, message.hello()));
    SendLeaders(*received.stream);
  }
  return sessions_.OnMessage(*id, received);
}

absl::Status Leader::OnOffer(const std::shared_ptr<PeerStream>& stream,
                             const v1::Report::Offer& offer) {
  const int index = offer.index();
  RETURN_IF_ERROR(CheckOffer(job_, options_.shards, offer));
  if (offer.standby()) return standby_.OnOffer(stream, offer);
  if (offer.has_memory() && offer.term() < follower_terms_[index])
    return absl::UnavailableError(absl::StrCat("another server has taken shard ", index, " over"));
  if (const auto old = followers_.members().find(index); old != followers_.members().end()) {
    // The old stream may be that of a dead process, so the new one retries until the old one ends.
    if (offer.term() <= old->second.offer.term()) {
      return absl::UnavailableError(
          absl::StrCat("shard ", index, " is already served at ", old->second.offer.address()));
    }
    Disconnect(*old->second.stream, absl::UnavailableError("another server has taken it over"));
    if (outcome_) return peer_outcome_;
  }
  follower_terms_[index] = offer.term();
  followers_.members()[index] = {stream, offer};
  stream->Send({}, {});  // Shows that it has found shard 0.
  SendLeaders(*stream);
  spdlog::info("shard {} joined from {}", index, Printable(offer.address()));
  return absl::OkStatus();
}

absl::Status Leader::OnReport(int shard, const v1::Report& report) {
  Followers::Member& member = followers_.members().at(shard);
  if (report.has_stopping()) {
    if (phase_ != Phase::kRunning) return absl::UnavailableError("it was interrupted");
    spdlog::info("shard {} was interrupted; writing a checkpoint", shard);
    incarnations_.SetCause(absl::StrCat("shard ", shard, " was interrupted"));
    rounds().Halt();
  } else if (report.has_held() && !member.offered()) {
    member.held.push_back(report.held());
  } else if (report.has_standby()) {
    member.standby = report.standby();
    incarnations_.HoldAll();
  } else if (report.has_started()) {
    member.started = phase_ == Phase::kStarting && report.started() == rounds().incarnation();
  } else if (phase_ == Phase::kStarting && report.has_tables_full()) {
    Stop(absl::ResourceExhaustedError(Printable(report.tables_full())));
  } else if (phase_ != Phase::kRunning) {
    return absl::OkStatus();  // A checkpoint from before the rollback.
  } else if (report.has_joined()) {
    sessions_.OnJoined(shard, report.joined());
  } else if (report.has_lost()) {
    const v1::Report::Lost& lost = report.lost();
    sessions_.Drop(lost.worker(),
                   Annotate(absl::Status(static_cast<absl::StatusCode>(lost.code()), lost.reason()),
                            absl::StrCat("on shard ", shard)));
  } else {
    return rounds().OnReport(shard, report);
  }
  return absl::OkStatus();
}

void Leader::Disconnect(PeerStream& stream, const absl::Status& reason) {
  if (const std::optional<WorkerId> id = workers_.IdOf(&stream)) return sessions_.Drop(*id, reason);
  if (standby_.Owns(&stream)) return standby_.OnLost(reason);
  const std::optional<int> shard = followers_.IndexOf(&stream);
  if (!shard) return stream.Close(reason);
  const std::optional<v1::JobStatus::Standby>& standby = followers_.members().at(*shard).standby;
  spdlog::warn(
      "shard {} was lost{}{}; the job goes on {}", *shard, reason.ok() ? "" : ": ",
      Printable(reason.message()),
      standby && standby->ready() ? "with its standby" : "from a checkpoint when it is back");
  followers_.Remove(*shard, reason.ok() ? absl::UnavailableError("it was lost") : reason);
  if (phase_ == Phase::kWaiting) return;
  incarnations_.SetCause(absl::StrCat("shard ", *shard, " was lost"));
  RollBack();
}

void Leader::OnTick() {
  const double now = runtime_.clock();
  for (const WorkerId id : workers_.Expired(now, options_.lease_seconds)) {
    sessions_.Drop(id, LeaseExpired(options_.lease_seconds));
  }
  for (const WorkerId id : hangs_.Tick(now)) sessions_.Drop(id, absl::OkStatus());
  standby_.OnTick(now);
  incarnations_.OnTick();
  if (phase_ == Phase::kRunning) rounds().OnTick();
  if (followers_.complete()) had_followers_at_ = now;
  if (!followers_.complete() || (phase_ == Phase::kRunning && rounds().workers() > 0)) {
    had_workers_at_ = now;
  }
  if (now - had_followers_at_ > options_.follower_timeout) {
    Stop(absl::DeadlineExceededError(
        absl::StrCat("gave up after ", FormatDuration(options_.follower_timeout), " of ", State(),
                     "; check their logs and --peers, or raise --connect-timeout")));
  } else if (options_.worker_timeout && now - had_workers_at_ > *options_.worker_timeout) {
    Stop(NoWorkerFor(*options_.worker_timeout));
  }
}

absl::Status Leader::Advance() {
  if (phase_ == Phase::kWaiting && followers_.offered()) RETURN_IF_ERROR(Start());
  if (phase_ == Phase::kStarting &&
      std::ranges::all_of(followers_.members(), [](auto& entry) { return entry.second.started; })) {
    RETURN_IF_ERROR(Launch());
  }
  return phase_ == Phase::kRunning ? Train() : absl::OkStatus();
}

absl::Status Leader::Start() {
  WorkerTable::Peer* first_worker = nullptr;
  if (options_.start_from) {
    if (!options_.overwrite) RETURN_IF_ERROR(CheckFollowersAreNew(followers_, runtime_.disk));
    first_worker = sessions_.FirstWorker();
    if (first_worker == nullptr) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const bool starts,
                   incarnations_.Start(first_worker, options_.overwrite && !started_));
  if (starts) phase_ = Phase::kStarting;
  return absl::OkStatus();
}

absl::Status Leader::Launch() {
  // A job with the wrong paths must leave the folder as it was.
  if (incarnations_.job_changed() && !sessions_.AnyFits(rounds())) return absl::OkStatus();
  RETURN_IF_ERROR(incarnations_.Launch());
  phase_ = Phase::kRunning;
  sessions_.Open(rounds());
  return absl::OkStatus();
}

absl::Status Leader::Train() {
  if (!started_ &&
      (rounds().version() > 0 ||
       (IsExternal(job_) ? rounds().scripts() : rounds().workers()) >= options_.min_workers)) {
    started_ = true;
    if (options_.on_started) options_.on_started();
  }
  if (started_) rounds().Open();
  if (started_ && rounds().workers() > 0 && options_.on_working) {
    std::exchange(options_.on_working, nullptr)();
  }
  std::vector<RoundLoop::Fault> faults = rounds().TakeFaults();
  do {
    for (const auto& [id, fault] : faults) sessions_.Drop(id, fault);
    RETURN_IF_ERROR(rounds().Advance());
    faults = rounds().TakeFaults();
  } while (!faults.empty());
  RETURN_IF_ERROR(incarnations_.OnAdvanced());
  if (rounds().done()) {
    End(absl::OkStatus());
  } else if (rounds().halted()) {
    if (const auto& faulty = rounds().faulty()) sessions_.Bar(*faulty);
    if (!rounds().room().ok()) stop_ = rounds().room();
    RollBack();
  }
  return absl::OkStatus();
}

// All peers reconnect, and the followers then report what they hold.
void Leader::RollBack() {
  if (stop_) return End(*stop_);
  const absl::Status reason = absl::UnavailableError("the servers start the round over");
  followers_.RemoveAll(reason);
  sessions_.Close(reason);
  incarnations_.Pause();
  phase_ = Phase::kWaiting;
}

void Leader::Stop(const absl::Status& reason) {
  if (phase_ != Phase::kRunning) return End(reason);
  if (!stop_) stop_ = reason;
  rounds().Halt();
}

void Leader::End(absl::Status outcome) {
  // Before the launch, the folder still belongs to whatever ran there last.
  if (incarnations_.launched()) outcome = rounds().End(outcome);
  // If only this server has failed, its peers wait for it to restart.
  const bool job_failed =
      phase_ == Phase::kRunning && !absl::IsCancelled(outcome) && !absl::IsUnavailable(outcome);
  if (!outcome.ok()) {
    peer_outcome_ = job_failed ? absl::AbortedError(outcome.message())
                               : absl::UnavailableError(outcome.message());
  }
  outcome_ = outcome;
  if (outcome.ok() && IsExternal(job_)) {
    for (const auto& [id, peer] : workers_.peers())
      SendModel(*peer.stream, peer.streams > 0 && !incarnations_.constants().view.empty());
  }
  workers_.RemoveAll(peer_outcome_);
  // Should this server be lost during its uploads, the others still have all that it takes to end
  // the job. Whether the uploads succeed is for the caller to find out.
  if (outcome.ok() && runtime_.disk.remote() && (options_.shards > 1 || standby_.paired())) {
    standby_.SendRecord();
    AwaitStored(runtime_.disk).IgnoreError();
  }
  followers_.RemoveAll(peer_outcome_);
  standby_.End(peer_outcome_);
}

void Leader::SendModel(PeerStream& stream, bool has_constants) {
  if (receiving_model_.insert(&stream).second)
    SendFinalModel(runtime_.disk, job_, has_constants, stream);
}

std::string Leader::State() const {
  if (outcome_) return outcome_->ok() ? "finished" : "stopped";
  if (!followers_.complete()) {
    std::vector<int> missing;
    for (int index = 1; index < options_.shards; ++index) {
      if (!followers_.members().contains(index)) missing.push_back(index);
    }
    return "waiting for shard(s) " + absl::StrJoin(missing, ", ");
  }
  if (phase_ == Phase::kStarting && !incarnations_.job_changed()) return "loading a checkpoint";
  if (stop_) return "stopping";
  if (standby_.awaits_store()) return "waiting for the store";
  return phase_ == Phase::kRunning && started_ && rounds().workers() > 0 ? hangs_.State()
                                                                         : "waiting for workers";
}

void Leader::Describe(v1::JobStatus& status) {
  status.set_name(job_.name());
  status.set_state(State());
  status.set_shards(options_.shards);
  status.set_epochs(job_.training().has_epochs() ? job_.training().epochs() : 0);
  for (const auto& [id, peer] : workers_.peers()) {
    v1::JobStatus::Worker& worker = *status.add_workers();
    worker.set_id(id);
    worker.set_name(peer.name);
    worker.set_lanes(peer.ready ? peer.ready->lanes() : 0);
    worker.set_seconds_since_contact(peer.silent_seconds);
    worker.set_seconds_stalled(hangs_.SecondsStalled(id));
  }
  if (standby_.paired()) *status.add_standbys() = standby_.Describe();
  for (const auto& [index, member] : followers_.members()) {
    if (member.standby) *status.add_standbys() = *member.standby;
  }
  if (incarnations_.rounds() != nullptr) rounds().Describe(status);
}

}  // namespace accrual

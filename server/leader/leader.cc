#include "server/leader/leader.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "server/checkpoint/constants.h"
#include "server/leader/clean_checkpoints.h"
#include "server/leader/final_model.h"
#include "server/leader/join_checks.h"
#include "server/leader/recovery.h"
#include "server/leader/relayout.h"
#include "server/leader/run_start.h"
#include "server/output/model_info.h"
#include "server/output/run_folder.h"
#include "server/schedule/shard_layout.h"

namespace accrual {

Leader::Leader(const v1::Job& job, v1::Graph graph, const Runtime& runtime, LeaderOptions options,
               Takeover takeover)
    : job_(job),
      graph_(std::move(graph)),
      runtime_(runtime),
      options_(std::move(options)),
      store_(runtime, 0, options_.shards),
      hangs_(workers_, options_.hang_timeout),
      followers_(options_.shards),
      sessions_({job_, graph_, constants_, shards_, options_.start_from, workers_, hangs_,
                 followers_, faults_, options_.lease_seconds,
                 takeover.shard ? PreprocessingToFollow(takeover.record.preprocessing())
                                : PreprocessingToFollow(options_.start_from, runtime.disk)}),
      own_(std::move(takeover)),
      standby_(0, options_.shards, *own_.terms, workers_,
               [this](bool whole) { return rounds_->RecordForStandby(whole); }),
      job_before_(job),
      had_followers_at_(runtime.clock()),
      had_workers_at_(runtime.clock()),
      outcome_(options_.finished ? std::optional(absl::OkStatus()) : std::nullopt) {
  if (own_.shard) rollback_cause_ = "the standby of shard 0 took over";
  if (outcome_) return;
  absl::StatusOr<FaultLog> faults = options_.start_from ? FaultLog() : FaultLog::Read(runtime.disk);
  faults.ok() ? void(faults_ = *std::move(faults)) : End(faults.status());
  // An earlier primary may be frozen with the file open. It then writes to one that has no name.
  if (standby_.term() < 2 || options_.start_from || runtime.disk.remote()) return;
  if (const absl::StatusOr<Bytes> lines = runtime.disk.Read(kMetricsFile); lines.ok())
    runtime.disk.Write(kMetricsFile, {lines->view}).IgnoreError();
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
                   if (phase_ == Phase::kRunning) rounds_->OnPartial(partial);
                 },
                 [&](event::Left& left) { Disconnect(*left.stream, left.reason); },
                 [&](event::Saved& saved) {
                   if (phase_ != Phase::kRunning) return;
                   rounds_->OnSaved(saved.file, std::string(saved.status.message()));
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
  holds_all_ |= standby_.paired();
  if (holds_all_ && phase_ == Phase::kRunning) rounds_->HoldAll();
  standby_.Advance();
  if (!standby_.paired()) return;
  const std::string address = standby_.Describe().address();
  if (leaders_ && leaders_->standby() == address) return;
  leaders_.emplace().set_primary(own_.terms->own().address());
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
    rollback_cause_ = absl::StrCat("shard ", shard, " was interrupted");
    rounds_->Halt();
  } else if (report.has_held() && !member.offered()) {
    member.held.push_back(report.held());
  } else if (report.has_standby()) {
    member.standby = report.standby();
    holds_all_ = true;
  } else if (report.has_started()) {
    member.started = phase_ == Phase::kStarting && report.started() == rounds_->incarnation();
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
    return rounds_->OnReport(shard, report);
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
  rollback_cause_ = absl::StrCat("shard ", *shard, " was lost");
  RollBack();
}

void Leader::OnTick() {
  const double now = runtime_.clock();
  for (const WorkerId id : workers_.Expired(now, options_.lease_seconds)) {
    sessions_.Drop(id, LeaseExpired(options_.lease_seconds));
  }
  for (const WorkerId id : hangs_.Tick(now)) sessions_.Drop(id, absl::OkStatus());
  standby_.OnTick(now);
  faults_.Flush(runtime_.disk).IgnoreError();
  if (phase_ == Phase::kRunning) rounds_->OnTick();
  if (followers_.complete()) had_followers_at_ = now;
  if (!followers_.complete() || (phase_ == Phase::kRunning && rounds_->workers() > 0)) {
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
  ASSIGN_OR_RETURN(const v1::Holdings own, store_.Holdings());
  const int64_t incarnation = std::max(NextIncarnation(own, followers_),
                                       own_.shard ? own_.shard->start().incarnation() + 1 : 0);
  ASSIGN_OR_RETURN(const bool resumed, ResumeFromMemory(incarnation));
  if (resumed) return absl::OkStatus();
  std::optional<Checkpoint> source = std::exchange(options_.start_from, std::nullopt);
  fresh_ = source.has_value();
  if (source) RETURN_IF_ERROR(WriteFirstCheckpoint(*std::move(source), *first_worker, incarnation));
  return Resume(incarnation);
}

absl::Status Leader::WriteFirstCheckpoint(Checkpoint source, WorkerTable::Peer& first_worker,
                                          int64_t incarnation) {
  const v1::Ready first = first_worker.ready.value_or(v1::Ready());
  if (IsExternal(job_)) graph_ = first_worker.graph;
  std::string constants = std::exchange(first_worker.initial_constants, {});
  if (std::exchange(first_worker.asked, false)) {
    source = FromWeights(std::exchange(first_worker.initial_weights, {}));
    source.rows = TakeTableTensors(graph_, constants);
    spdlog::info("{} registered a model of {} tensors", first_worker.name,
                 FormatCount(graph_.parameters_size() + graph_.constants_size()));
  } else if (IsExternal(job_)) {
    constants = CarryOver(std::exchange(options_.start_constants, {}).view, source, graph_);
  } else if (source.buffers.empty()) {
    ASSIGN_OR_RETURN(std::tie(graph_, source), options_.make_model(first.preprocessing()));
  }
  if (source.manifest.has_job()) {
    RETURN_IF_ERROR(CheckSameTables(source.manifest.graph(), graph_));
    RETURN_IF_ERROR(
        CheckSameMeaning(source.manifest.record().preprocessing(), first.preprocessing()));
  }
  Checkpoint checkpoint = MakeFirstCheckpoint(std::move(source), job_, graph_, first);
  checkpoint.manifest.set_run(options_.new_run);
  checkpoint.manifest.set_incarnation(incarnation);
  // First, since they may come from the run that this one replaces.
  RETURN_IF_ERROR(WriteStartRows(runtime_.disk, checkpoint));
  RETURN_IF_ERROR(ClearFolder(runtime_.disk, CheckpointName::Of(checkpoint.manifest).file()));
  RETURN_IF_ERROR(runtime_.disk.Remove(kFaultsFile));
  if (!constants.empty()) RETURN_IF_ERROR(runtime_.disk.Write(kConstantsFile, {constants}));
  return WriteCheckpoint(runtime_.disk, std::move(checkpoint));
}

absl::Status Leader::Resume(int64_t incarnation) {
  ASSIGN_OR_RETURN(std::optional<Recovery> recovery,
                   Recover(store_.files(), followers_, faults_, options_.overwrite && !started_));
  if (!recovery) return absl::OkStatus();
  v1::Manifest& manifest = recovery->checkpoint.manifest;
  if (!fresh_) {
    RETURN_IF_ERROR(CheckSameJob(runtime_.disk, manifest.job(), job_));
    for (const auto& [index, member] : followers_.members()) {
      if (member.offer.holdings().incarnation() > 0) continue;
      spdlog::warn("shard {} has no state of its own, and gets it from shard 0's files", index);
    }
    NoteRaisedEpochs(job_, manifest);
  }
  RETURN_IF_ERROR(TakeLayout(manifest.graph()));
  job_before_ = manifest.job();
  job_changed_ = HoldsOtherText(runtime_.disk, job_);
  if (faults_.Voids(recovery->name.id)) NoteNoCleanCheckpoint(*manifest.mutable_record());
  const bool replays = std::ranges::any_of(faults_.faults(), [&](const v1::Faults::Fault& fault) {
    return fault.has_clean() && manifest.incarnation() <= fault.incarnation();
  });
  manifest.set_incarnation(incarnation);
  *manifest.mutable_job() = job_;
  *manifest.mutable_graph() = graph_;
  *manifest.mutable_shard() = shards_.front();

  std::vector<CheckpointId> kept = recovery->kept;
  DiscardMemory();
  rounds_.reset();
  launched_ = false;
  own_.shard.reset();
  const v1::Order::Start start = StartFor(manifest);
  Checkpoint own = Distribute(*std::move(recovery), start, shards_, followers_);
  v1::Manifest resumed = own.manifest;
  Shard::State state(start, shards_.front(), runtime_.table_memory);
  RETURN_IF_ERROR(state.Load(std::move(own)));
  own_.shard = std::make_unique<Shard>(start, shards_.front(), std::move(state), runtime_);
  Enter({std::move(resumed), shards_, std::move(kept),
         replays ? RoundLoop::Origin::kReplay : RoundLoop::Origin::kCheckpoint});
  return absl::OkStatus();
}

absl::StatusOr<bool> Leader::ResumeFromMemory(int64_t incarnation) {
  if (!own_.shard || !memory_counts_) return false;
  Shard& shard = *own_.shard;
  const std::optional<v1::Memory> own = shard.memory();
  if (!own) return false;
  RETURN_IF_ERROR(TakeLayout(shard.start().graph()));
  // A leader that is still here knows that it has not committed what it holds.
  std::optional<v1::Memory> common =
      rounds_ ? std::nullopt : MemoryAfterHeld(shard, shards_, followers_);
  if (!common) common = CommonMemory(*own, followers_);
  if (!common || faults_.Voids({common->made_in(), common->version()})) return false;
  ASSIGN_OR_RETURN(std::vector<CheckpointId> kept,
                   UsableCheckpoints(store_.files(), followers_, faults_));
  v1::Manifest manifest;
  manifest.set_run(common->run());
  manifest.set_incarnation(incarnation);
  *manifest.mutable_job() = job_;
  *manifest.mutable_graph() = graph_;
  *manifest.mutable_shard() = shards_.front();
  *manifest.mutable_record() = common->version() > own->version() ? own_.held_record : own_.record;
  v1::Order order;
  v1::Order::Start& start = *order.mutable_start() = StartFor(manifest);
  start.set_from_memory(true);
  *start.mutable_memory() = *common;
  rounds_.reset();
  launched_ = fresh_ = false;
  if (!shard.Resume(start).ok()) {
    DiscardMemory();
    return false;
  }
  *manifest.mutable_position() = shard.position();
  Enter({std::move(manifest), shards_, std::move(kept), RoundLoop::Origin::kMemory});
  if (rounds_->writer().lacks_best()) {
    spdlog::warn("the best model had not reached the store, so the job returns to a checkpoint");
    DiscardMemory();
    phase_ = Phase::kWaiting;
    return false;
  }
  for (const auto& [index, member] : followers_.members()) followers_.Order(index, order);
  return true;
}

absl::Status Leader::TakeLayout(const v1::Graph& graph) {
  if (IsExternal(job_)) graph_ = graph;
  if (graph.size() != graph_.size()) {
    return absl::InternalError(
        "the checkpoint lays its parameters out in another way than this release");
  }
  shards_ = CutShards(job_.optimizer(), graph_, options_.shards);
  if (constants_.view.size() < ConstantsSize(graph_) || graph_.constants().empty()) {
    ASSIGN_OR_RETURN(constants_, ReadConstants(runtime_.disk, graph_));
  }
  return absl::OkStatus();
}

v1::Order::Start Leader::StartFor(const v1::Manifest& manifest) const {
  v1::Order::Start start = StartOrder(manifest);
  start.set_lease_seconds(options_.lease_seconds);
  start.set_hold(holds_all_);
  return start;
}

void Leader::Enter(RoundLoop::Start start) {
  store_.Enter(start.manifest.run(), start.manifest.incarnation());
  NoteFaults(faults_, *start.manifest.mutable_record());
  origin_ = start.origin;
  memory_counts_ = true;
  rounds_ = std::make_unique<RoundLoop>(
      RoundLoop::Context{job_, graph_, constants_.view, runtime_, store_, workers_, followers_,
                         *own_.shard, options_.watchers, hangs_},
      std::move(start));
  phase_ = Phase::kStarting;
}

absl::Status Leader::Launch() {
  // A job with the wrong paths must leave the folder as it was.
  if (job_changed_ && !sessions_.AnyFits(*rounds_)) return absl::OkStatus();
  RETURN_IF_ERROR(ReopenFolder(runtime_.disk, job_, job_before_));
  RETURN_IF_ERROR(
      WriteModelInfo(runtime_.disk, job_, graph_, rounds_->writer().record().preprocessing()));
  if (origin_ == RoundLoop::Origin::kMemory) {
    spdlog::info("going on from update {}, with none undone", FormatCount(rounds_->version()));
  } else if (!fresh_) {
    spdlog::info("resuming from the checkpoint of update {}", FormatCount(rounds_->version()));
  }
  rounds_->writer().Begin(rounds_->incarnation(), rollback_cause_);
  phase_ = Phase::kRunning;
  launched_ = true;
  job_changed_ = false;
  job_before_ = job_;
  // Only now, so that a standby never takes a folder over that has yet to be reopened.
  standby_.Attach(own_.shard.get());
  sessions_.Open(*rounds_);
  return absl::OkStatus();
}

absl::Status Leader::Train() {
  if (!started_ &&
      (rounds_->version() > 0 ||
       (IsExternal(job_) ? rounds_->scripts() : rounds_->workers()) >= options_.min_workers)) {
    started_ = true;
    if (options_.on_started) options_.on_started();
  }
  if (started_) rounds_->Open();
  if (started_ && rounds_->workers() > 0 && options_.on_working) {
    std::exchange(options_.on_working, nullptr)();
  }
  std::vector<RoundLoop::Fault> faults = rounds_->TakeFaults();
  do {
    for (const auto& [id, fault] : faults) sessions_.Drop(id, fault);
    RETURN_IF_ERROR(rounds_->Advance());
    faults = rounds_->TakeFaults();
  } while (!faults.empty());
  if (const std::optional<std::string> doubt = rounds_->TakeDoubt()) {
    v1::Faults::Fault fault;
    fault.set_departure(*doubt);
    AddFault(std::move(fault));
  }
  if (rounds_->done()) {
    End(absl::OkStatus());
  } else if (rounds_->halted()) {
    if (!rounds_->faulty() && !rounds_->written_constants().empty())
      RETURN_IF_ERROR(MoveWrittenConstants());
    if (const auto& faulty = rounds_->faulty()) BarWorker(*faulty);
    if (!rounds_->room().ok()) stop_ = rounds_->room();
    RollBack();
  }
  return absl::OkStatus();
}

// Writes a checkpoint in the new layout, from which the job goes on as after any rollback.
absl::Status Leader::MoveWrittenConstants() {
  const std::set<std::string>& names = rounds_->written_constants();
  spdlog::info("the script writes to {}{}, which will travel with the weights from now on",
               Printable(*names.begin()),
               names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
  rollback_cause_ = "the script wrote to a frozen tensor";
  DiscardMemory();
  Checkpoint whole = rounds_->Whole();
  RETURN_IF_ERROR(MoveIntoBuffer(names, constants_.view, whole));
  whole.manifest.set_incarnation(rounds_->incarnation() + 1);
  return WriteCheckpoint(runtime_.disk, std::move(whole));
}

// The round that was audited is computed again in any case, since its update was never applied.
void Leader::BarWorker(const Auditor::Identity& faulty) {
  v1::Faults::Fault fault =
      DescribeFault(rounds_->writer().record(), faulty, rounds_->incarnation());
  if (fault.has_clean()) DiscardMemory();
  AddFault(std::move(fault));
  // Once the worker is gone, no audit would find the fault again. Flush retries a failure.
  AwaitStored(runtime_.disk).IgnoreError();
  sessions_.Bar(faulty);
  rollback_cause_ = absl::StrCat(faulty.name, " computed wrong numbers");
}

void Leader::AddFault(v1::Faults::Fault fault) {
  if (const absl::Status status = faults_.Add(runtime_.disk, std::move(fault)); !status.ok())
    spdlog::warn("{}; it waits in memory", Printable(status.message()));
  NoteFaults(faults_, rounds_->writer().record());
}

void Leader::DiscardMemory() {
  memory_counts_ = false;
  standby_.Attach(nullptr);
}

// All peers reconnect, and the followers then report what they hold.
void Leader::RollBack() {
  if (stop_) return End(*stop_);
  const absl::Status reason = absl::UnavailableError("the servers start the round over");
  followers_.RemoveAll(reason);
  sessions_.Close(reason);
  rounds_->writer().PauseTraining();
  own_.record = rounds_->writer().RecordNow();
  phase_ = Phase::kWaiting;
}

void Leader::Stop(const absl::Status& reason) {
  if (phase_ != Phase::kRunning) return End(reason);
  if (!stop_) stop_ = reason;
  rounds_->Halt();
}

void Leader::End(absl::Status outcome) {
  // Before the launch, the folder still belongs to whatever ran there last.
  if (launched_) outcome = rounds_->End(outcome);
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
      SendModel(*peer.stream, peer.streams > 0 && !constants_.view.empty());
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
  if (phase_ == Phase::kStarting && !job_changed_) return "loading a checkpoint";
  if (stop_) return "stopping";
  if (standby_.awaits_store()) return "waiting for the store";
  return phase_ == Phase::kRunning && started_ && rounds_->workers() > 0 ? hangs_.State()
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
  if (rounds_) rounds_->Describe(status);
}

}  // namespace accrual

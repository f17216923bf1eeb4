#include "server/leader/incarnations.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "server/checkpoint/constants.h"
#include "server/leader/clean_checkpoints.h"
#include "server/leader/recovery.h"
#include "server/leader/relayout.h"
#include "server/leader/run_start.h"
#include "server/output/model_info.h"
#include "server/output/run_folder.h"
#include "server/schedule/shard_layout.h"

namespace accrual {

Incarnations::Incarnations(const Context& context, v1::Graph graph, Takeover takeover)
    : context_(context),
      job_(context.job),
      runtime_(context.runtime),
      options_(context.options),
      followers_(context.followers),
      graph_(std::move(graph)),
      store_(runtime_, 0, options_.shards),
      own_(std::move(takeover)),
      job_before_(job_),
      cause_(own_.shard ? "the standby of shard 0 took over" : "shard 0 was started again") {}

v1::Preprocessing Incarnations::Preprocessing() const {
  return own_.shard ? PreprocessingToFollow(own_.record.preprocessing())
                    : PreprocessingToFollow(options_.start_from, runtime_.disk);
}

absl::Status Incarnations::OpenFolder() {
  if (options_.start_from) return absl::OkStatus();
  Disk& disk = runtime_.disk;
  ASSIGN_OR_RETURN(faults_, FaultLog::Read(disk));
  // An earlier primary may be frozen with the file open. It then writes to one that has no name.
  if (context_.standby.term() < 2 || disk.remote()) return absl::OkStatus();
  if (const absl::StatusOr<Bytes> lines = disk.Read(kMetricsFile); lines.ok())
    disk.Write(kMetricsFile, {lines->view}).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<bool> Incarnations::Start(WorkerTable::Peer* first_worker, bool overwrite) {
  ASSIGN_OR_RETURN(const v1::Holdings own, store_.Holdings());
  const int64_t incarnation = std::max(NextIncarnation(own, followers_),
                                       own_.shard ? own_.shard->start().incarnation() + 1 : 0);
  ASSIGN_OR_RETURN(const bool resumed, ResumeFromMemory(incarnation));
  if (resumed) return true;
  std::optional<Checkpoint> source = std::exchange(options_.start_from, std::nullopt);
  fresh_ = source.has_value();
  if (source && first_worker != nullptr)
    RETURN_IF_ERROR(WriteFirstCheckpoint(*std::move(source), *first_worker, incarnation));
  return Resume(incarnation, overwrite);
}

absl::Status Incarnations::WriteFirstCheckpoint(Checkpoint source, WorkerTable::Peer& first_worker,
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

absl::StatusOr<bool> Incarnations::Resume(int64_t incarnation, bool overwrite) {
  ASSIGN_OR_RETURN(std::optional<Recovery> recovery,
                   Recover(store_, followers_, faults_, overwrite));
  if (!recovery) return false;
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
  const v1::Order::Start start = Renew(manifest, incarnation);

  std::vector<CheckpointId> kept = recovery->kept;
  DiscardMemory();
  rounds_.reset();
  launched_ = false;
  own_.shard.reset();
  Checkpoint own = Distribute(*std::move(recovery), start, shards_, followers_);
  v1::Manifest resumed = own.manifest;
  Shard::State state(start, shards_.front(), runtime_.table_memory);
  RETURN_IF_ERROR(state.Load(std::move(own)));
  own_.shard = std::make_unique<Shard>(start, shards_.front(), std::move(state), runtime_);
  Enter({std::move(resumed), shards_, std::move(kept),
         replays ? RoundLoop::Origin::kReplay : RoundLoop::Origin::kCheckpoint});
  return true;
}

absl::StatusOr<bool> Incarnations::ResumeFromMemory(int64_t incarnation) {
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
  ASSIGN_OR_RETURN(std::vector<CheckpointId> kept, UsableCheckpoints(store_, followers_, faults_));
  v1::Manifest manifest;
  manifest.set_run(common->run());
  *manifest.mutable_record() = common->version() > own->version() ? own_.held_record : own_.record;
  if (!rounds_) {
    RETURN_IF_ERROR(CatchUpWithCheckpoint(store_.files(), {own->incarnation(), common->version()},
                                          *manifest.mutable_record()));
  }
  v1::Order order;
  v1::Order::Start& start = *order.mutable_start() = Renew(manifest, incarnation);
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
    return false;
  }
  for (const auto& [index, member] : followers_.members()) followers_.Order(index, order);
  return true;
}

absl::Status Incarnations::TakeLayout(const v1::Graph& graph) {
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

v1::Order::Start Incarnations::Renew(v1::Manifest& manifest, int64_t incarnation) const {
  manifest.set_incarnation(incarnation);
  *manifest.mutable_job() = job_;
  *manifest.mutable_graph() = graph_;
  *manifest.mutable_shard() = shards_.front();
  v1::Order::Start start = StartOrder(manifest);
  start.set_lease_seconds(options_.lease_seconds);
  start.set_hold(holds_all_);
  return start;
}

void Incarnations::Enter(RoundLoop::Start start) {
  store_.Enter(
      start.manifest.run(), start.manifest.incarnation(),
      start.origin == RoundLoop::Origin::kMemory ? std::nullopt : std::optional(start.kept.back()));
  NoteFaults(faults_, *start.manifest.mutable_record());
  origin_ = start.origin;
  memory_counts_ = true;
  rounds_ = std::make_unique<RoundLoop>(
      RoundLoop::Context{job_, graph_, constants_.view, runtime_, store_, context_.workers,
                         followers_, *own_.shard, options_.watchers, context_.hangs},
      std::move(start));
}

absl::Status Incarnations::Launch() {
  RETURN_IF_ERROR(ReopenFolder(runtime_.disk, job_, job_before_));
  RETURN_IF_ERROR(
      WriteModelInfo(runtime_.disk, job_, graph_, rounds_->writer().record().preprocessing()));
  if (origin_ == RoundLoop::Origin::kMemory) {
    spdlog::info("going on from update {}, with none undone", FormatCount(rounds_->version()));
  } else if (!fresh_) {
    spdlog::info("resuming from the checkpoint of update {}", FormatCount(rounds_->version()));
  }
  rounds_->writer().Begin(rounds_->incarnation(), cause_);
  launched_ = true;
  job_changed_ = false;
  job_before_ = job_;
  // Only now, so that a standby never takes a folder over that has yet to be reopened.
  context_.standby.Attach(own_.shard.get());
  return absl::OkStatus();
}

absl::Status Incarnations::OnAdvanced() {
  if (const std::optional<std::string> doubt = rounds_->TakeDoubt()) {
    v1::Faults::Fault fault;
    fault.set_departure(*doubt);
    AddFault(std::move(fault));
  }
  if (!rounds_->halted()) return absl::OkStatus();
  if (const auto& faulty = rounds_->faulty()) {
    OnFaulty(*faulty);
    return absl::OkStatus();
  }
  return rounds_->written_constants().empty() ? absl::OkStatus() : MoveWrittenConstants();
}

// Writes a checkpoint in the new layout, from which the job goes on as after any rollback.
absl::Status Incarnations::MoveWrittenConstants() {
  const std::set<std::string>& names = rounds_->written_constants();
  spdlog::info("the script writes to {}{}, which will travel with the weights from now on",
               Printable(*names.begin()),
               names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
  cause_ = "the script wrote to a frozen tensor";
  DiscardMemory();
  Checkpoint whole = rounds_->Whole();
  RETURN_IF_ERROR(MoveIntoBuffer(names, constants_.view, whole));
  whole.manifest.set_incarnation(rounds_->incarnation() + 1);
  return WriteCheckpoint(runtime_.disk, std::move(whole));
}

// The round that was audited is computed again in any case, since its update was never applied.
void Incarnations::OnFaulty(const Auditor::Identity& faulty) {
  v1::Faults::Fault fault =
      DescribeFault(rounds_->writer().record(), faulty, rounds_->incarnation());
  if (fault.has_clean()) DiscardMemory();
  AddFault(std::move(fault));
  // Once the worker is gone, no audit would find the fault again. Flush retries a failure.
  AwaitStored(runtime_.disk).IgnoreError();
  cause_ = absl::StrCat(faulty.name, " computed wrong numbers");
}

void Incarnations::AddFault(v1::Faults::Fault fault) {
  if (const absl::Status status = faults_.Add(runtime_.disk, std::move(fault)); !status.ok())
    spdlog::warn("{}; it waits in memory", Printable(status.message()));
  NoteFaults(faults_, rounds_->writer().record());
}

void Incarnations::DiscardMemory() {
  memory_counts_ = false;
  context_.standby.Attach(nullptr);
}

void Incarnations::Pause() {
  rounds_->writer().PauseTraining();
  own_.record = rounds_->writer().RecordNow();
}

}  // namespace accrual

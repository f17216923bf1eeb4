#include "server/leader/round_loop.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "common/tensor/device_memory.h"
#include "server/leader/clean_checkpoints.h"
#include "server/leader/script_lease.h"
#include "server/output/run_folder.h"
#include "server/output/score.h"

namespace accrual {
namespace {

// A lease's id holds its incarnation above these bits.
constexpr int kLeaseBits = 40;
// If the job is at fault, a second try gives NaN again. A worker that fails outright is restarted
// and may get the second try too, so such failures get a third.
constexpr int kNonFiniteTries = 2;
constexpr int kFailureTries = 3;

}  // namespace

RoundLoop::RoundLoop(const Context& context, Start start)
    : context_(context),
      manifest_(std::move(start.manifest)),
      plan_(context.job, manifest_.record().train_data().rows()),
      shards_(context.followers, std::move(start.shards), context.own),
      tables_(context.graph, shards_, context.runtime),
      model_(plan_, shards_, tables_),
      writer_(context.runtime, context.graph, context.constants, plan_, shards_.own().position(),
              manifest_.record(), start.origin != Origin::kMemory, context.watchers),
      time_split_(*writer_.record().mutable_time(),
                  context.job.training().consistency() == v1::Training::BSP,
                  context.watchers.on_span),
      scheduler_(
          plan_, manifest_.record().validation_data().rows(),
          {.rounds = {manifest_.position().rounds().begin(), manifest_.position().rounds().end()},
           .first_lease = incarnation() << kLeaseBits}),
      leases_(plan_, scheduler_, shards_, context.workers, context.hangs, writer_.record()),
      pushes_(context.followers.shards()),
      checkpointer_(context.job.checkpoint(), writer_.record(), shards_, std::move(start.kept),
                    start.origin == Origin::kCheckpoint ? std::optional(mark()) : std::nullopt,
                    now()),
      validator_(context.job, context.graph, scheduler_, shards_, model_, writer_),
      auditor_(plan_, scheduler_, context.workers, shards_.size(), writer_.record()) {
  context.own.Bind({&context.workers, &context.store,
                    [this](const v1::Report& report) { failure_.Update(OnReport(0, report)); },
                    [this] { return ManifestNow(); }});
  NoteHost(0);  // A standby's first record must name the first checkpoint too.
}

void RoundLoop::AddWorker(WorkerId id, int lanes) {
  scheduler_.AddWorker(id, std::min(lanes, plan_.slots()));
  writer_.WorkerJoined(DescribeWorker(id), workers());
}

int64_t RoundLoop::scripts() const {
  int64_t count = 0;
  for (const auto& [id, peer] : context_.workers.peers()) {
    if (scheduler_.HasWorker(id) && peer.ready) count += peer.ready->lanes();
  }
  return count;
}

RunWriter::Worker RoundLoop::DescribeWorker(WorkerId id) const {
  const WorkerTable::Peer& peer = *context_.workers.Find(id);
  return {context_.workers.NameOf(id), peer.name, peer.ready ? peer.ready->lanes() : 0,
          scheduler_.ExamplesPerSecond(id)};
}

void RoundLoop::RemoveWorker(WorkerId id, const absl::Status& reason) {
  v1::Order order;
  order.set_forget(id);
  shards_.OrderAll(order);
  hosts_noted_.erase(id);
  if (!scheduler_.HasWorker(id)) return;
  pushes_.Forget(id);
  writer_.WorkerLeft(DescribeWorker(id), reason);
  if (const std::optional<Grant> lost = scheduler_.RemoveWorker(id)) {
    failure_.Update(absl::AbortedError(
        absl::StrCat(Scheduler::kMaxLosses, " workers in a row were lost ", Where(*lost),
                     "; their logs may say why, such as a lack of memory. Then ", kHowToResume)));
  }
  if (workers() > 0) return;
  writer_.PauseTraining();
  if (!halting_) spdlog::warn("no workers are left; waiting for one to join");
}

void RoundLoop::OnFailure(WorkerId id, std::string_view reason) {
  pushes_.Forget(id);
  for (const Grant& grant : scheduler_.HeldBy(id)) {
    if (scheduler_.Retry(grant.id, kFailureTries)) continue;
    failure_.Update(absl::AbortedError(
        absl::StrCat("the work ", Where(grant), " fails wherever it runs: ", reason)));
  }
}

void RoundLoop::OnTick() {
  ticked_ = true;
  tables_.OnTick();
}

void RoundLoop::OnSaved(std::string_view file, const std::string& error) {
  if (checkpointer_.OnSaved(file, error, now())) writer_.Checkpointed(saved_version());
}

absl::StatusOr<Grant> RoundLoop::FindGrant(WorkerId id, int64_t lease) const {
  if (const Grant* grant = scheduler_.Find(id, lease)) return *grant;
  if (const int64_t of = lease >> kLeaseBits; of > 0 && of < incarnation()) {
    return Violation(absl::StrCat("its contribution is from incarnation ", of,
                                  ", and the job is in incarnation ", incarnation()));
  }
  return Violation("it answered a lease that it does not hold, or has answered before");
}

absl::Status RoundLoop::OnTrailer(WorkerId id, event::Received& received) {
  const v1::Trailer& trailer = received.message.trailer();
  ASSIGN_OR_RETURN(const Grant grant, FindGrant(id, trailer.lease()));
  RETURN_IF_ERROR(CheckTrailer(trailer, grant.count));
  RETURN_IF_ERROR(CheckScriptTrailer(plan_, grant, trailer));
  v1::Record& record = writer_.record();
  if (received.contribution) {
    record.set_bytes_pushed(record.bytes_pushed() +
                            leases_.BytesOf(PushCodec(context_.job.training())));
  }
  if (received.shared) record.set_pushes_shared(record.pushes_shared() + 1);
  AddDeviceMemory(trailer.device_memory(), *record.mutable_device_memory());
  const bool has_part = static_cast<bool>(received.contribution);
  RETURN_IF_ERROR(
      pushes_.AddTrailer(grant, trailer, has_part, std::move(*received.message.mutable_outputs())));
  return has_part ? shards_.own().Stage(id, received) : absl::OkStatus();
}

absl::Status RoundLoop::OnStaged(int shard, const v1::Report::Staged& staged) {
  ASSIGN_OR_RETURN(const Grant grant, FindGrant(staged.worker(), staged.lease()));
  return pushes_.AddStaged(grant, shard, staged.non_finite());
}

absl::Status RoundLoop::OnReport(int shard, const v1::Report& report) {
  switch (report.kind_case()) {
    case v1::Report::kStaged:
      if (const absl::Status fault = OnStaged(shard, report.staged()); !fault.ok()) {
        faults_.emplace_back(report.staged().worker(), fault);
      }
      break;
    case v1::Report::kHeld:
      return shards_.OnHeld(shard, report.held());
    case v1::Report::kHashed:
      auditor_.OnHash(report.hashed());
      break;
    case v1::Report::kSaved:
      OnSaved(report.saved().file(), report.saved().error());
      break;
    case v1::Report::kWeights:
      return shards_.OnWeights(shard, report.weights());
    case v1::Report::kTableStats:
      return tables_.OnStats(shard, report.table_stats());
    case v1::Report::kRowBlock:
      return tables_.OnBlock(report.row_block());
    case v1::Report::kTablesFull:
      room_.Update(absl::ResourceExhaustedError(Printable(report.tables_full())));
      Halt();
      break;
    case v1::Report::kDiverged:
      failure_.Update(Diverged(last_added_, report.diverged()));
      break;
    default:
      return Violation("it sent a report that shard 0 does not know");
  }
  return absl::OkStatus();
}

absl::Status RoundLoop::Advance() {
  while (failure_.ok()) {
    Update();
    if (!failure_.ok() || shards_.own().update_due()) break;
    if (shards_.own().settled()) {
      RecordScores();
      FollowStream();
    }
    RETURN_IF_ERROR(validator_.Advance(halting_));
    if (halting_ || !written_constants_.empty() || finished()) {
      RETURN_IF_ERROR(Finish());
      break;
    }
    Dispatch();
    // After Dispatch, so that the workers need not wait for it.
    if (checkpointer_.Due(mark(), now())) checkpointer_.Begin(incarnation(), mark(), now());
    std::optional<Push> push = pushes_.Pop();
    if (!push) break;
    Take(*std::move(push));
  }
  return failure_;
}

void RoundLoop::Update() {
  if (auditor_.open() && shards_.own().update_due()) Audit();
  if (!auditor_.open()) shards_.Commit();
  if (adding_since_ && !shards_.own().update_due()) {
    // Under BSP, an earlier answer's addition holds up no lane but those that wait anyway.
    if (shards_.own().settled())
      time_split_.Updated(last_added_.round, *adding_since_, now(), scheduler_.lanes());
    adding_since_.reset();
  }
}

void RoundLoop::Audit() {
  // The round is complete, so all of these are repeats.
  while (std::optional<Push> push = pushes_.Pop()) Take(*std::move(push));
  leases_.Send(auditor_.Advance(now()));
  halted_ = faulty().has_value();
  shards_.own().Withhold(auditor_.open());
}

void RoundLoop::Take(Push push) {
  const Grant grant = *scheduler_.Find(push.worker, push.lease);
  time_split_.Answered(grant, context_.workers.Find(grant.worker)->name, push.trailer, now(),
                       scheduler_.lanes(), scheduler_.LoadOf(grant.worker) > grant.count);
  if (push.non_finite) return Retry(grant, push);
  for (const WorkerId faulty : scheduler_.Complete(grant.id, now())) {
    faults_.emplace_back(faulty, Violation("it keeps failing at work that other workers can do; "
                                           "check its hardware and drivers"));
  }
  if (grant.superseded) return Settle(grant, push, /*add=*/false, auditor_.OnRepeated(grant.id));
  if (grant.kind != v1::Lease::TRAIN)
    return failure_.Update(validator_.Take(grant, std::move(push)));
  const int64_t examples = plan_.stream() ? push.trailer.rows()
                                          : plan_.ExamplesOf(grant.round, grant.first, grant.count);
  AddScore(ScoreOf(push.trailer, examples), unrecorded_[grant.round]);
  unrecorded_stop_ |= push.trailer.stop();
  last_added_ = grant;
  adding_since_ = now();
  if (hosts_noted_.insert(grant.worker).second) NoteHost(context_.workers.Find(grant.worker)->host);
  const bool audited = auditor_.OnAdded(grant, now());
  // A standby that takes over applies what every shard holds.
  shards_.own().Withhold(audited);
  Settle(grant, push, /*add=*/true, audited);
}

void RoundLoop::NoteHost(uint64_t host) {
  if (!IsAudited(context_.job) || context_.job.training().on_fault() != v1::Training::REPLAY)
    return writer_.record().clear_clean();
  std::optional<v1::CleanCheckpoint> newest;
  if (const std::optional<BestId>& best = writer_.named_bests().written()) {
    newest.emplace().set_incarnation(checkpointer_.newest().incarnation);
    newest->set_version(checkpointer_.newest().version);
    newest->set_best_checksum(best->checksum);
    if (best->version) newest->set_best_version(*best->version);
  }
  NoteContribution(host, newest, writer_.record());
}

void RoundLoop::Settle(const Grant& grant, const Push& push, bool add, bool audited) {
  v1::Order order;
  v1::Order::Settle& settle = *order.mutable_settle();
  settle.set_worker(grant.worker);
  settle.set_lease(grant.id);
  settle.set_add(add);
  settle.set_round(grant.round);
  settle.set_first(grant.first);
  settle.set_count(grant.count);
  settle.set_version(grant.version);
  *settle.mutable_unused() = push.trailer.unused();
  *settle.mutable_written() = push.trailer.written();
  *settle.mutable_weights() = push.trailer.weights();
  *settle.mutable_rates() = push.trailer.rates();
  *settle.mutable_cursors() = push.trailer.cursors();
  settle.set_overflow(push.trailer.overflow());
  settle.set_rows(push.trailer.rows());
  settle.set_hold(audited || shards_.holds());
  settle.set_hash(audited);
  for (const int shard : push.shards) shards_.Order(shard, order);
}

void RoundLoop::Retry(const Grant& grant, const Push& push) {
  Settle(grant, push, /*add=*/false);
  if (scheduler_.Retry(grant.id, kNonFiniteTries)) {
    spdlog::warn("{} computed NaN or infinity {}; it is rejected, and tried again",
                 context_.workers.NameOf(grant.worker), Where(grant));
  } else {
    failure_.Update(Diverged(grant, "the loss or its gradient is NaN or infinite"));
  }
}

void RoundLoop::RecordScores() {
  for (const auto& [round, score] : std::exchange(unrecorded_, {})) writer_.Trained(round, score);
  if (std::exchange(unrecorded_stop_, false)) writer_.record().set_stopped(true);
}

// Once a stream has ended, the update skips the rest of its epoch's rounds.
void RoundLoop::FollowStream() {
  const v1::Position& position = shards_.own().position();
  if (!plan_.stream() || position.rounds(0) == scheduler_.slowest_round()) return;
  scheduler_.SkipTo(position.rounds(0));
  if (position.examples() > 0) return;
  failure_.Update(absl::AbortedError("the stream has no rows; check its shards and its `read`"));
}

bool RoundLoop::finished() const {
  return validator_.current() == nullptr && (scheduler_.finished() || validator_.stopping());
}

void RoundLoop::Dispatch() {
  if (!open_ || validator_.gathering()) return;
  leases_.Send(scheduler_.Dispatch(shards_.served_version(), now()), validator_.current());
  if (std::exchange(ticked_, false))
    leases_.Send(scheduler_.RepeatOverdue(shards_.served_version(), now()), validator_.current());
  if (scheduler_.training_in_flight()) writer_.ResumeTraining();
}

// A finished job is checkpointed too, so that its epochs can be raised.
absl::Status RoundLoop::Finish() {
  writer_.PauseTraining();
  const bool abandons = validator_.abandons(halting_);
  if (done_ || halted_ || checkpointer_.writing() || (validator_.gathering() && !abandons))
    return absl::OkStatus();
  if (finished() || abandons) written_constants_.clear();
  // No audit can need them any more, and the last checkpoint has them removed.
  const bool frees_clean = finished() && !writer_.record().clean().empty();
  if (frees_clean) writer_.record().clear_clean();
  if (!written_constants_.empty()) {
    ASSIGN_OR_RETURN(halted_,
                     model_.State({{.incarnation = incarnation() + 1, .version = version()}}));
  } else if ((frees_clean || !checkpointer_.Holds(mark())) &&
             !std::exchange(last_checkpoint_begun_, true)) {
    checkpointer_.Begin(incarnation(), mark(), now());
  } else if (finished()) {
    ASSIGN_OR_RETURN(done_, model_.Final());
  } else {
    halted_ = true;
    spdlog::info("stopped with a checkpoint of update {}", FormatCount(saved_version()));
  }
  return absl::OkStatus();
}

Checkpoint RoundLoop::Whole() {
  Checkpoint whole{ManifestNow(), model_.buffers()};
  *whole.manifest.mutable_row_files() = model_.row_files();
  *whole.manifest.mutable_position() = shards_.own().position();
  return whole;
}

Checkpointer::Mark RoundLoop::mark() const {
  const v1::Record& record = writer_.record();
  return {version(), record.epochs_ended(), scheduler_.slowest_round(), record.validated_version()};
}

v1::Manifest RoundLoop::ManifestNow() {
  v1::Manifest manifest = manifest_;
  *manifest.mutable_record() = writer_.RecordForCheckpoint();
  return manifest;
}

std::string RoundLoop::Where(const Grant& grant) const {
  const bool train = grant.kind == v1::Lease::TRAIN;
  const int64_t round = train ? grant.round : std::max<int64_t>(scheduler_.slowest_round() - 1, 0);
  return absl::StrCat(train ? "in" : "after", " round ", leases_.StepOf(round) + 1, " (epoch ",
                      plan_.EpochOf(round) + 1, ")");
}

absl::Status RoundLoop::Diverged(const Grant& grant, std::string_view symptom) const {
  return absl::OutOfRangeError(absl::StrCat(
      "the job diverged ", Where(grant), ": ", symptom, "; lower optimizer.lr, set ",
      "optimizer.clip_norm or schedule.warmup_epochs, and check that ",
      IsExternal(context_.job) ? "your program" : "data.scale", " brings the features near 1"));
}

absl::Status RoundLoop::End(const absl::Status& outcome) {
  std::vector<RunWriter::Worker> present;
  for (const auto& [id, peer] : context_.workers.peers()) {
    if (scheduler_.HasWorker(id)) present.push_back(DescribeWorker(id));
  }
  return writer_.End(outcome, model_.buffers(), present);
}

std::string RoundLoop::RecordForStandby(bool whole) {
  v1::Record record = writer_.RecordForStandby(whole);
  // Otherwise they are of a round that is not complete.
  if (shards_.own().update_due() || shards_.own().settled()) {
    for (const auto& [round, score] : unrecorded_)
      AddScore(score, (*record.mutable_open_epochs())[plan_.EpochOf(round)]);
    if (unrecorded_stop_) record.set_stopped(true);
  }
  return record.SerializeAsString();
}

void RoundLoop::Describe(v1::JobStatus& status) const {
  const v1::Position& position = shards_.own().position();
  const int64_t round = std::min(scheduler_.slowest_round(), plan_.rounds() - 1);
  status.set_incarnation(incarnation());
  status.set_updates(position.version());
  status.set_epoch(std::min(writer_.record().epochs_ended(), plan_.EpochOf(round)) + 1);
  status.set_epochs(plan_.epochs());
  status.set_round(leases_.StepOf(round) + 1);
  status.set_rounds(plan_.steps());
  status.set_examples(position.examples());
  status.set_examples_per_second(writer_.ExamplesPerSecond());
  status.set_staleness_mean(static_cast<double>(position.staleness_sum()) /
                            static_cast<double>(std::max<int64_t>(position.version(), 1)));
  status.set_staleness_max(position.staleness_max());
  status.mutable_checkpoint()->set_updates(saved_version());
  status.mutable_checkpoint()->set_seconds_ago(now() - checkpointer_.saved_at());
  status.set_audited_rounds(writer_.record().audited_rounds());
  status.set_checkpoint_error(Printable(checkpointer_.error()));
  for (v1::JobStatus::Table& table : tables_.Describe()) *status.add_tables() = std::move(table);
  for (v1::JobStatus::Worker& worker : *status.mutable_workers()) {
    if (!scheduler_.HasWorker(worker.id())) continue;
    worker.set_examples_per_second(scheduler_.ExamplesPerSecond(worker.id()));
    for (const int slot : scheduler_.SlotsOf(worker.id())) worker.add_slots(slot);
  }
}

}  // namespace accrual

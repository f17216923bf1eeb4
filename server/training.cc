#include "server/training.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/device_memory.h"
#include "common/job.h"
#include "common/status.h"
#include "common/text.h"
#include "server/layout.h"
#include "server/run_folder.h"
#include "server/score.h"

namespace accrual {
namespace {

// A lease's id holds its incarnation above these bits.
constexpr int kLeaseBits = 40;
// NaN comes back on a second try if the job is at fault. A worker that fails outright leaves, so
// its machine may get the second try too.
constexpr int kNonFiniteTries = 2;
constexpr int kFailureTries = 3;
// One pull of changes cannot make up for more.
constexpr int kMaxRoundsOfChanges = 4;

}  // namespace

Training::Training(const Context& context, Checkpoint own, std::vector<v1::Shard> shards,
                   std::vector<CheckpointId> kept)
    : context_(context),
      manifest_(own.manifest),
      validation_rows_(own.manifest.record().validation_data().rows()),
      plan_(context.job, own.manifest.record().train_data().rows()),
      model_(plan_, context.graph, std::move(shards), context.followers, own.manifest.position(),
             std::move(own.buffers)),
      recorder_(context.surroundings, context.graph, plan_, model_.own().position(),
                own.manifest.record(), context.watchers),
      timekeeper_(*recorder_.record().mutable_time(),
                  context.job.training().consistency() == v1::Training::BSP,
                  context.watchers.on_span),
      scheduler_(plan_, validation_rows_,
                 {.rounds = {own.manifest.position().rounds().begin(),
                             own.manifest.position().rounds().end()},
                  .epochs_validated = own.manifest.record().epochs_ended(),
                  .first_lease = incarnation() << kLeaseBits}),
      arrivals_(context.followers.shards()),
      checkpointer_(context.job.checkpoint(), context.keeper, context.followers, std::move(kept),
                    mark(), now()) {}

void Training::AddWorker(WorkerId id, int lanes) {
  scheduler_.AddWorker(id, std::min(lanes, plan_.slots()));
  recorder_.WorkerJoined(Introduce(id), workers());
}

Recorder::Worker Training::Introduce(WorkerId id) const {
  const Roster::Peer& peer = *context_.roster.Find(id);
  return {context_.roster.NameOf(id), peer.name, peer.ready ? peer.ready->lanes() : 0,
          scheduler_.ExamplesPerSecond(id)};
}

void Training::RemoveWorker(WorkerId id, const absl::Status& reason) {
  v1::Order order;
  order.set_forget(id);
  context_.followers.OrderAll(order);
  if (!scheduler_.HasWorker(id)) return;
  arrivals_.Forget(id);
  recorder_.WorkerLeft(Introduce(id), reason);
  if (const std::optional<Grant> lost = scheduler_.RemoveWorker(id)) {
    failure_.Update(absl::AbortedError(
        absl::StrCat(Scheduler::kMaxLosses, " workers in a row were lost ", Where(*lost),
                     "; their logs may say why, such as a lack of memory. Then ", kHowToResume)));
  }
  if (workers() > 0) return;
  recorder_.PauseTraining();
  if (!halting_) spdlog::warn("no workers are left; waiting for one to join");
}

void Training::OnFailure(WorkerId id, std::string_view reason) {
  arrivals_.Forget(id);
  for (const Grant& grant : scheduler_.HeldBy(id)) {
    if (scheduler_.Retry(grant.id, kFailureTries)) continue;
    failure_.Update(absl::AbortedError(
        absl::StrCat("the work ", Where(grant), " fails wherever it runs: ", reason)));
  }
}

void Training::OnSaved(std::string_view file, const std::string& error) {
  if (checkpointer_.OnSaved(file, error, now())) recorder_.Checkpointed(saved_version());
}

absl::StatusOr<Grant> Training::FindGrant(WorkerId id, int64_t lease) const {
  if (const Grant* grant = scheduler_.Find(id, lease)) return *grant;
  if (const int64_t of = lease >> kLeaseBits; of > 0 && of < incarnation()) {
    return Violation(absl::StrCat("its contribution is from incarnation ", of,
                                  ", and the job is in incarnation ", incarnation()));
  }
  return Violation("it answered a lease that it does not hold, or has answered before");
}

int64_t Training::BytesOf(const Codec& codec) const {
  size_t bytes = 0;
  for (const v1::Shard& shard : model_.shards()) {
    bytes += shard.statistics() * sizeof(float) +
             EncodedBytes(codec, SizeOf(shard) - shard.statistics());
  }
  return static_cast<int64_t>(bytes);
}

absl::Status Training::OnTrailer(WorkerId id, event::Received& received) {
  const v1::Trailer& trailer = received.message.trailer();
  ASSIGN_OR_RETURN(const Grant grant, FindGrant(id, trailer.lease()));
  RETURN_IF_ERROR(CheckMetrics(trailer));
  v1::Record& record = recorder_.record();
  if (received.contribution) {
    record.set_bytes_pushed(record.bytes_pushed() + BytesOf(PushCodec(context_.job.training())));
  }
  if (received.shared) record.set_pushes_shared(record.pushes_shared() + 1);
  AddDeviceMemory(trailer.device_memory(), *record.mutable_device_memory());
  return arrivals_.AddTrailer(grant, trailer, std::move(received.contribution),
                              received.known_finite);
}

absl::Status Training::OnStaged(int shard, const v1::Report::Staged& staged) {
  ASSIGN_OR_RETURN(const Grant grant, FindGrant(staged.worker(), staged.lease()));
  return arrivals_.AddStaged(grant, shard, staged.non_finite());
}

absl::Status Training::OnReport(int shard, const v1::Report& report) {
  switch (report.kind_case()) {
    case v1::Report::kStaged:
      if (const absl::Status fault = OnStaged(shard, report.staged()); !fault.ok()) {
        faults_.emplace_back(report.staged().worker(), fault);
      }
      break;
    case v1::Report::kSquares:
      model_.OnSquares(shard, report.squares());
      break;
    case v1::Report::kSaved:
      OnSaved(report.saved().file(), report.saved().error());
      break;
    case v1::Report::kWeights:
      return model_.OnWeights(shard, report.weights());
    case v1::Report::kDiverged:
      failure_.Update(Diverged(last_added_, report.diverged()));
      break;
    default:
      return Violation("it sent a report that shard 0 does not know");
  }
  return absl::OkStatus();
}

absl::Status Training::Advance() {
  while (failure_.ok()) {
    RETURN_IF_ERROR(Update());
    if (model_.own().update_due()) break;
    if (model_.own().settled()) Book();
    if (slices_ && !scheduler_.training_in_flight()) recorder_.PauseTraining();
    if (slices_ && !scheduler_.validating()) EndEpoch();
    if (halting_ || scheduler_.finished()) {
      WindUp();
      break;
    }
    Dispatch();
    // After the workers have their answer.
    if (checkpointer_.Due(mark(), now())) BeginCheckpoint();
    std::optional<Arrival> arrival = arrivals_.Pop();
    if (!arrival) break;
    Take(*std::move(arrival));
  }
  return failure_;
}

absl::Status Training::Update() {
  if (const absl::Status status = model_.Update(); !status.ok()) {
    return Diverged(last_added_, status.message());
  }
  if (adding_since_ && !model_.own().update_due()) {
    // Under BSP, an earlier answer's addition holds up no lane but those that wait anyway.
    if (model_.own().settled())
      timekeeper_.Updated(last_added_.round, *adding_since_, now(), scheduler_.lanes());
    adding_since_.reset();
  }
  return absl::OkStatus();
}

void Training::Take(Arrival arrival) {
  const Grant grant = *scheduler_.Find(arrival.worker, arrival.lease);
  timekeeper_.Answered(grant, context_.roster.Find(grant.worker)->name, arrival.trailer, now(),
                       scheduler_.lanes(), scheduler_.LoadOf(grant.worker) > grant.count);
  if (arrival.non_finite) return Retry(grant, arrival);
  for (const WorkerId faulty : scheduler_.Complete(grant.id, now())) {
    faults_.emplace_back(faulty, Violation("it keeps failing at work that other workers can do; "
                                           "check its hardware and drivers"));
  }
  if (grant.superseded) return model_.Discard(arrival);
  if (grant.kind == v1::Lease::VALIDATE) {
    if (slices_) (*slices_)[grant.first] = ScoreOf(arrival.trailer, 0);
    return;
  }
  AddScore(ScoreOf(arrival.trailer, plan_.ExamplesOf(grant.round, grant.first, grant.count)),
           unbooked_[grant.round]);
  last_added_ = grant;
  adding_since_ = now();
  model_.Add(grant, std::move(arrival));
}

void Training::Retry(const Grant& grant, const Arrival& arrival) {
  model_.Discard(arrival);
  if (scheduler_.Retry(grant.id, kNonFiniteTries)) {
    spdlog::warn("{} computed NaN or infinity {}; it is rejected, and tried again",
                 context_.roster.NameOf(grant.worker), Where(grant));
  } else {
    failure_.Update(Diverged(grant, "the loss or its gradient is NaN or infinite"));
  }
}

void Training::Book() {
  for (const auto& [round, score] : std::exchange(unbooked_, {})) recorder_.Trained(round, score);
  if (!slices_ && scheduler_.epochs_trained() > recorder_.record().epochs_ended()) {
    slices_.emplace(scheduler_.validation_slices());
    model_.Pin(true);
  }
}

// Returns early while the followers' weights are on their way.
void Training::EndEpoch() {
  std::optional<v1::Score> validation;
  std::optional<Floats> best = Floats();
  if (slices_ && validation_rows_ > 0) {
    v1::Score total = ScoreOf({}, validation_rows_);
    for (const v1::Score& slice : *slices_) AddScore(slice, total);
    if (recorder_.IsBest(total)) best = model_.Gather();
    validation = total;
  }
  if (!best) return;
  recorder_.EndEpoch(model_.served_version(), validation, *std::move(best));
  slices_.reset();
  model_.Pin(false);
}

void Training::Dispatch() {
  if (!open_ || (slices_ && !scheduler_.validating())) return;
  Send(scheduler_.Dispatch(model_.served_version(), now()));
  if (std::exchange(ticked_, false)) Send(scheduler_.RepeatOverdue(model_.served_version(), now()));
  if (scheduler_.training_in_flight()) recorder_.ResumeTraining();
}

void Training::Send(const std::vector<Grant>& grants) {
  std::map<WorkerId, v1::ServerMessage> messages;
  for (const Grant& grant : grants) {
    *messages[grant.worker].add_leases() = context_.hangs.Watch(grant, scheduler_.Describe(grant));
  }
  for (auto& [id, message] : messages) {
    Roster::Peer& peer = *context_.roster.Find(id);
    Weights weights;
    if (const int64_t before = std::exchange(peer.version_sent, model_.served_version());
        before != model_.served_version()) {
      const v1::Training& training = context_.job.training();
      const bool summed = training.consistency() == v1::Training::BSP && training.accrue();
      const int64_t rounds_behind =
          (model_.served_version() - before) / (summed ? 1 : plan_.slots());
      const bool whole = before < 0 || model_.own().pinned() || rounds_behind > kMaxRoundsOfChanges;
      weights = {model_.Serve(id, whole), PullCodec(training, whole).On(model_.shards().front())};
      v1::Record& record = recorder_.record();
      record.set_bytes_pulled(record.bytes_pulled() + BytesOf(weights.codec));
    }
    peer.link->Send(std::move(message), std::move(weights));
  }
}

// A finished job is checkpointed too, so that its epochs can be raised.
void Training::WindUp() {
  recorder_.PauseTraining();
  if (checkpointer_.writing() || (slices_ && !scheduler_.validating())) return;
  if (!checkpointer_.Holds(mark()) && !std::exchange(last_checkpoint_begun_, true)) {
    return BeginCheckpoint();
  }
  if (scheduler_.finished()) {
    result_ = model_.Gather().value_or(Floats());
  } else {
    halted_ = true;
    spdlog::info("stopped with a checkpoint of update {}", FormatCount(saved_version()));
  }
}

Checkpointer::Mark Training::mark() const {
  return {version(), recorder_.record().epochs_ended(), scheduler_.slowest_round()};
}

void Training::BeginCheckpoint() {
  Checkpoint own{manifest_, model_.own().CopyBuffers()};
  *own.manifest.mutable_position() = model_.own().position();
  *own.manifest.mutable_record() = recorder_.RecordForCheckpoint();
  checkpointer_.Begin(std::move(own), mark(), now());
}

std::string Training::Where(const Grant& grant) const {
  const bool train = grant.kind == v1::Lease::TRAIN;
  const int64_t round =
      train ? grant.round : scheduler_.epochs_trained() * plan_.rounds_per_epoch() - 1;
  return absl::StrCat(train ? "in" : "after", " round ", round + 1, " (epoch ",
                      plan_.EpochOf(round) + 1, ")");
}

absl::Status Training::Diverged(const Grant& grant, std::string_view symptom) const {
  return absl::OutOfRangeError(absl::StrCat(
      "the job diverged ", Where(grant), ": ", symptom, "; lower optimizer.lr, set ",
      "optimizer.clip_norm or schedule.warmup_epochs, and check that ",
      IsExternal(context_.job) ? "your program" : "data.scale", " brings the features near 1"));
}

absl::Status Training::End(const absl::Status& outcome) {
  std::vector<Recorder::Worker> present;
  for (const auto& [id, peer] : context_.roster.peers()) {
    if (scheduler_.HasWorker(id)) present.push_back(Introduce(id));
  }
  return recorder_.End(outcome, result_, present);
}

void Training::Describe(v1::JobStatus& status) const {
  const v1::Position& position = model_.own().position();
  const int64_t round = std::min(scheduler_.slowest_round(), plan_.rounds() - 1);
  status.set_incarnation(incarnation());
  status.set_updates(position.version());
  status.set_epoch(std::min(recorder_.record().epochs_ended(), plan_.EpochOf(round)) + 1);
  status.set_round(round + 1);
  status.set_rounds(plan_.rounds());
  status.set_examples(position.examples());
  status.set_examples_per_second(recorder_.ExamplesPerSecond());
  status.set_staleness_mean(static_cast<double>(position.staleness_sum()) /
                            static_cast<double>(std::max<int64_t>(position.version(), 1)));
  status.set_staleness_max(position.staleness_max());
  status.mutable_checkpoint()->set_updates(saved_version());
  status.mutable_checkpoint()->set_seconds_ago(now() - checkpointer_.saved_at());
  status.set_checkpoint_error(Printable(checkpointer_.error()));
  for (v1::JobStatus::Worker& worker : *status.mutable_workers()) {
    if (!scheduler_.HasWorker(worker.id())) continue;
    worker.set_examples_per_second(scheduler_.ExamplesPerSecond(worker.id()));
    for (const int slot : scheduler_.SlotsOf(worker.id())) worker.add_slots(slot);
  }
}

}  // namespace accrual

#include "server/training.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/device_memory.h"
#include "common/job.h"
#include "common/status.h"
#include "common/text.h"
#include "server/best.h"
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
// Added to a lease's version, so that a worker tells these weights from the rounded ones.
constexpr int64_t kUncompressed = int64_t{1} << 62;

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
  RETURN_IF_ERROR(CheckTrailer(trailer, grant.count));
  v1::Record& record = recorder_.record();
  if (received.contribution) {
    record.set_bytes_pushed(record.bytes_pushed() + BytesOf(PushCodec(context_.job.training())));
  }
  if (received.shared) record.set_pushes_shared(record.pushes_shared() + 1);
  AddDeviceMemory(trailer.device_memory(), *record.mutable_device_memory());
  return arrivals_.AddTrailer(grant, trailer, std::move(received.contribution),
                              received.known_finite,
                              std::move(*received.message.mutable_outputs()));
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
    RETURN_IF_ERROR(Validate());
    if (halting_ || finished()) {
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
  if (grant.kind != v1::Lease::TRAIN) {
    if (!validation_) return;
    if (grant.kind == v1::Lease::SCORE) return validation_->AddScoring(arrival.trailer);
    return failure_.Update(
        validation_->AddSlice(grant.first, ScoreOf(arrival.trailer, scheduler_.RowsIn(grant.first)),
                              std::move(arrival.outputs)));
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
}

// Takes validations as far as they can go now. Under ASP, another may fall due during one.
absl::Status Training::Validate() {
  while (true) {
    if (!validation_) BeginValidation();
    if (!validation_) return absl::OkStatus();
    if (!scheduler_.training_in_flight()) recorder_.PauseTraining();
    if (!scheduler_.validating() && validation_->needs_scoring()) scheduler_.BeginScoring();
    if (scheduler_.validating()) return absl::OkStatus();
    RETURN_IF_ERROR(EndValidation(*validation_));
    if (validation_) return absl::OkStatus();
  }
}

// If one is due. That follows from what a checkpoint holds, so no fault skips or adds one.
void Training::BeginValidation() {
  if (!model_.own().settled()) return;
  const v1::Record& record = recorder_.record();
  // The slot that ended this epoch now waits, so no other epoch ends before the validation does.
  const bool ends_epoch = scheduler_.epochs_trained() > record.epochs_ended();
  const int64_t every = context_.job.training().validate_every();
  const bool periodic = every > 0 && version() / every > record.validated_version() / every;
  // Under ASP, answers come in during a validation, and the last one must score the final model.
  const bool last = OutOfPatience(context_.job, record) && version() > record.validated_version();
  if (!ends_epoch && !periodic && !last) return;
  validation_.emplace(context_.job, scheduler_.validation_slices(), ends_epoch);
  scheduler_.BeginValidation();
  model_.Pin(true);
}

// Leaves it open while the followers' weights are on their way.
absl::Status Training::EndValidation(const Validation& validation) {
  std::optional<Floats> best = Floats();
  if (validation_rows_ > 0) {
    if (!validation_total_) validation_total_ = validation.Total();
    RETURN_IF_ERROR(CheckHasBestMetric(context_.job, *validation_total_));
    if (IsBetter(context_.job, *validation_total_, recorder_.record().best()))
      best = model_.Gather();
  }
  if (!best) return absl::OkStatus();
  recorder_.Validated(model_.served_version(), validation.ends_epoch(),
                      std::exchange(validation_total_, std::nullopt), *std::move(best));
  validation_.reset();
  model_.Pin(false);
  return absl::OkStatus();
}

bool Training::finished() const {
  return !validation_ && (scheduler_.finished() || OutOfPatience(context_.job, recorder_.record()));
}

void Training::Dispatch() {
  if (!open_ || (validation_ && !scheduler_.validating())) return;
  Send(scheduler_.Dispatch(model_.served_version(), now()));
  if (std::exchange(ticked_, false)) Send(scheduler_.RepeatOverdue(model_.served_version(), now()));
  if (scheduler_.training_in_flight()) recorder_.ResumeTraining();
}

// The grants are of one kind.
void Training::Send(const std::vector<Grant>& grants) {
  if (grants.empty()) return;
  const v1::Lease::Kind kind = grants.front().kind;
  // A validation scores the weights that are written, and not those that travel for training.
  const bool uncompressed = kind != v1::Lease::TRAIN && context_.job.training().compression() !=
                                                            v1::Training::Compression::NONE;
  const int64_t version = model_.served_version() + (uncompressed ? kUncompressed : 0);
  std::map<WorkerId, v1::ServerMessage> messages;
  for (const Grant& grant : grants) {
    v1::Lease& lease = *messages[grant.worker].add_leases() =
        context_.hangs.Watch(grant, scheduler_.Describe(grant));
    lease.set_version(version);
    if (kind != v1::Lease::SCORE || !validation_) continue;
    lease.mutable_outputs()->Assign(validation_->outputs().begin(), validation_->outputs().end());
  }
  for (auto& [id, message] : messages) {
    context_.roster.Find(id)->link->Send(
        std::move(message), kind == v1::Lease::SCORE ? Weights() : WeightsFor(id, version));
  }
}

// Empty if the worker has them. Otherwise, the followers send their parts too.
Weights Training::WeightsFor(WorkerId id, int64_t version) {
  const int64_t before = std::exchange(context_.roster.Find(id)->version_sent, version);
  if (before == version) return {};
  const v1::Training& training = context_.job.training();
  const bool summed = training.consistency() == v1::Training::BSP && training.accrue();
  const int64_t rounds_behind =
      (version - std::max<int64_t>(before, 0)) / (summed ? 1 : plan_.slots());
  const bool whole = before < 0 || before >= kUncompressed || rounds_behind > kMaxRoundsOfChanges;
  const bool uncompressed = version >= kUncompressed;
  const Codec codec = uncompressed ? Codec() : PullCodec(training, whole);
  v1::Record& record = recorder_.record();
  record.set_bytes_pulled(record.bytes_pulled() + BytesOf(codec));
  return {model_.Serve(id, whole, uncompressed), codec.On(model_.shards().front())};
}

// A finished job is checkpointed too, so that its epochs can be raised.
void Training::WindUp() {
  recorder_.PauseTraining();
  if (checkpointer_.writing() || (validation_ && !scheduler_.validating())) return;
  if (!checkpointer_.Holds(mark()) && !std::exchange(last_checkpoint_begun_, true)) {
    return BeginCheckpoint();
  }
  if (finished()) {
    result_ = model_.Gather().value_or(Floats());
  } else {
    halted_ = true;
    spdlog::info("stopped with a checkpoint of update {}", FormatCount(saved_version()));
  }
}

Checkpointer::Mark Training::mark() const {
  const v1::Record& record = recorder_.record();
  return {version(), record.epochs_ended(), scheduler_.slowest_round(), record.validated_version()};
}

void Training::BeginCheckpoint() {
  Checkpoint own{manifest_, model_.own().CopyBuffers()};
  *own.manifest.mutable_position() = model_.own().position();
  *own.manifest.mutable_record() = recorder_.RecordForCheckpoint();
  checkpointer_.Begin(std::move(own), mark(), now());
}

std::string Training::Where(const Grant& grant) const {
  const bool train = grant.kind == v1::Lease::TRAIN;
  const int64_t round = train ? grant.round : std::max<int64_t>(scheduler_.slowest_round() - 1, 0);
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

#include "server/recorder.h"

#include <absl/strings/str_format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/auc.h"
#include "common/job.h"
#include "common/random.h"
#include "common/safetensors.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "server/admission.h"
#include "server/best.h"
#include "server/checkpoint_file.h"
#include "server/run_folder.h"
#include "server/score.h"

namespace accrual {
namespace {

constexpr double kSecondsBetweenLines = 1;

double Ratio(int64_t count, double total) {
  return total > 0 ? static_cast<double>(count) / total : 0;
}

std::string_view StatusName(const absl::Status& outcome) {
  if (outcome.ok()) return "finished";
  return absl::IsCancelled(outcome) ? "interrupted" : "failed";
}

nlohmann::ordered_json ErrorOf(const absl::Status& status) {
  return status.ok() ? nlohmann::ordered_json() : nlohmann::ordered_json(status.message());
}

nlohmann::ordered_json FieldsOf(const Recorder::Worker& worker) {
  return {{"worker", worker.title},
          {"name", worker.name},
          {"lanes", worker.lanes},
          {"examples_per_second", worker.examples_per_second}};
}

nlohmann::ordered_json ToJson(const v1::TimeSplit& time, double total) {
  const double busy = time.data() + time.compute() + time.push() + time.update() + time.pull();
  return {{"data", time.data()},     {"compute", time.compute()},
          {"push", time.push()},     {"wait", std::max(0.0, total - busy)},
          {"update", time.update()}, {"pull", time.pull()}};
}

void AppendMetrics(const v1::Score& score, std::string_view except, std::string& line) {
  for (const auto& [name, mean] : Metrics(score)) {
    if (name != except) absl::StrAppendFormat(&line, "  %s %.4g", Printable(name), mean);
  }
}

uint64_t BestChecksum(const Disk& disk) {
  const absl::StatusOr<Bytes> file = disk.Read(kBestModelFile);
  return file.ok() ? Checksum(file->view) : 0;
}

}  // namespace

Recorder::Recorder(const Surroundings& surroundings, const v1::Graph& graph, const Plan& plan,
                   const v1::Position& position, v1::Record record, const Watchers& watchers)
    : disk_(surroundings.disk),
      clock_(surroundings.clock),
      graph_(graph),
      plan_(plan),
      position_(position),
      record_(std::move(record)),
      on_progress_(watchers.on_progress),
      journal_(disk_, position.version(), record_, watchers.on_lines),
      created_at_(clock_()),
      examples_before_(position.examples()),
      at_last_line_(position) {
  // A lost epoch has replaced the file. When the job is exact, that epoch will win again.
  if (record_.has_best() &&
      (record_.best_checksum() == 0 || record_.best_checksum() != BestChecksum(disk_))) {
    spdlog::warn("{} is not that of epoch {} any more, so the search for the best starts over",
                 Printable(disk_.PathOf(kBestModelFile)), record_.best_epoch());
    record_.clear_best();
  }
}

v1::Record Recorder::RecordForCheckpoint() {
  SaveBest().IgnoreError();  // There may be space again. End reports it if not.
  v1::Record copy = record_;
  copy.set_training_seconds(TrainingSeconds());
  copy.set_seconds(Seconds());
  return copy;
}

double Recorder::ExamplesPerSecond() const {
  return Ratio(position_.examples(), TrainingSeconds());
}

void Recorder::Begin(int64_t incarnation, std::string_view cause) {
  spdlog::info("training on {} examples an epoch, in {} round(s)",
               FormatCount(plan_.examples_per_epoch()), FormatCount(plan_.rounds_per_epoch()));
  Json fields = {{"release", kRelease},
                 {"incarnation", incarnation},
                 {"examples_per_epoch", plan_.examples_per_epoch()},
                 {"rounds_per_epoch", plan_.rounds_per_epoch()}};
  if (!journal_.empty()) fields["cause"] = cause;
  Append(journal_.empty() ? "start" : "resume", fields);
}

void Recorder::ResumeTraining() {
  if (!resumed_at_) resumed_at_ = clock_();
  if (!began_at_) began_at_ = resumed_at_;
}

void Recorder::PauseTraining() {
  record_.set_training_seconds(TrainingSeconds());
  resumed_at_.reset();
}

void Recorder::WorkerJoined(const Worker& worker, int workers) {
  record_.set_workers(std::max(record_.workers(), workers));
  Append("joined", FieldsOf(worker));
}

void Recorder::WorkerLeft(const Worker& worker, const absl::Status& reason) {
  Json fields = FieldsOf(worker);
  fields["error"] = ErrorOf(reason);
  Append("left", fields);
  last_line_at_.reset();  // The next line shows when training went on.
}

void Recorder::Checkpointed(int64_t version) { Append("checkpoint", {{"version", version}}); }

void Recorder::Trained(int64_t round, const v1::Score& score) {
  AddScore(score, (*record_.mutable_open_epochs())[plan_.EpochOf(round)]);
  AddScore(score, since_last_line_);
  // A running mean over about a twentieth of an epoch.
  const double weight =
      20 * Ratio(score.examples(), static_cast<double>(plan_.examples_per_epoch()));
  if (const double loss = Loss(score); !std::isnan(loss)) {
    recent_loss_ = std::lerp(recent_loss_.value_or(loss), loss, std::min(weight, 1.0));
  }
  ReportProgress();
  if (!last_line_at_ || clock_() >= *last_line_at_ + kSecondsBetweenLines) AppendProgress();
}

void Recorder::AppendProgress() {
  last_line_at_ = clock_();
  const v1::Position before = std::exchange(at_last_line_, position_);
  const double staleness = Ratio(position_.staleness_sum() - before.staleness_sum(),
                                 static_cast<double>(position_.version() - before.version()));
  const v1::Score score = std::exchange(since_last_line_, {});
  Json fields = {{"train_loss", Loss(score)}, {"lr", position_.lr()}, {"staleness", staleness}};
  if (!score.metrics().empty()) fields["train_metrics"] = Metrics(score);
  Append("progress", fields);
}

void Recorder::ReportProgress() {
  if (!on_progress_) return;
  const int epochs = plan_.job().training().epochs();
  const int64_t total = plan_.examples_per_epoch() * epochs;
  const int64_t done = position_.examples();
  on_progress_({.epoch = static_cast<int>(record_.epochs_ended()) + 1,
                .epochs = epochs,
                .fraction = Ratio(done, static_cast<double>(total)),
                .loss = recent_loss_.value_or(0),
                .examples_per_second = ExamplesPerSecond(),
                .seconds_left = (clock_() - began_at_.value_or(0)) *
                                Ratio(total - done, static_cast<double>(done - examples_before_))});
}

// Returns the start of its line in the log.
std::string Recorder::EndEpoch() {
  const int64_t epoch = record_.epochs_ended();
  *record_.mutable_train() = (*record_.mutable_open_epochs())[epoch];
  record_.mutable_open_epochs()->erase(epoch);
  record_.set_epochs_ended(epoch + 1);
  std::string line = absl::StrFormat("epoch %d/%d  train loss %.4g", epoch + 1,
                                     plan_.job().training().epochs(), Loss(record_.train()));
  AppendMetrics(record_.train(), "", line);
  return line;
}

void Recorder::Validated(int64_t version, bool ends_epoch, const std::optional<v1::Score>& score,
                         Floats best) {
  const int64_t epoch = record_.epochs_ended() + 1;
  std::string line = ends_epoch ? EndEpoch() : "update " + FormatCount(version);
  record_.set_validated_version(version);
  if (score) {
    *record_.mutable_validation() = *score;
    CountPatience(*score);
    absl::StrAppendFormat(&line, "  validation loss %.4g", Loss(*score));
    if (const std::optional<double> accuracy = Accuracy(plan_.job(), *score)) {
      absl::StrAppendFormat(&line, "  accuracy %.2f%%", 100 * *accuracy);
    }
    AppendMetrics(*score, "accuracy", line);
  }
  if (best) {
    *record_.mutable_best() = record_.validation();
    record_.set_best_epoch(epoch);
    record_.set_best_version(version);
    record_.clear_best_checksum();
    unsaved_best_ = std::move(best);
    if (const absl::Status status = SaveBest(); !status.ok()) {
      spdlog::warn("{}; it waits in memory", Printable(status.message()));
    }
  }
  spdlog::info("{}", line);
  Json fields = {{"epoch", epoch}, {"version", version}};
  if (ends_epoch) Put("train", record_.train(), fields);
  Put("validation", record_.validation(), fields);
  Append(ends_epoch ? "epoch" : "validation", fields);
}

void Recorder::CountPatience(const v1::Score& score) {
  if (!plan_.job().best().has_patience()) return;
  const bool better = IsBetter(plan_.job(), score, record_.to_beat());
  if (better) *record_.mutable_to_beat() = score;
  record_.set_validations_since_best(better ? 0 : record_.validations_since_best() + 1);
}

bool Recorder::stopped_early() const {
  return OutOfPatience(plan_.job(), record_) &&
         record_.epochs_ended() < plan_.job().training().epochs();
}

absl::Status Recorder::SaveBest() {
  if (!unsaved_best_) return absl::OkStatus();
  RETURN_IF_ERROR(SaveWeights(disk_, kBestModelFile, graph_, unsaved_best_));
  unsaved_best_ = {};
  record_.set_best_checksum(BestChecksum(disk_));
  return absl::OkStatus();
}

// The summary comes last: it is what marks the run as finished.
absl::Status Recorder::End(absl::Status outcome, const Floats& model,
                           const std::vector<Worker>& workers) {
  PauseTraining();
  if (since_last_line_.examples() > 0) AppendProgress();
  if (outcome.ok() && stopped_early()) {
    spdlog::info("stopping early, after {} validation(s) without a better one",
                 record_.validations_since_best());
    const auto open = record_.open_epochs().find(record_.epochs_ended());
    if (open != record_.open_epochs().end()) *record_.mutable_train() = open->second;
  }
  absl::Status written = SaveBest();
  if (outcome.ok()) written.Update(SaveWeights(disk_, kModelFile, graph_, model));
  const auto with_remedy = [&] {
    if (!outcome.ok() || written.ok()) return outcome;
    return absl::UnavailableError(
        absl::StrCat(written.message(), "; once that is mended, ", kHowToResume));
  };
  Json present = Json::array();
  for (const Worker& worker : workers) present.push_back(FieldsOf(worker));
  Append("end", {{"status", StatusName(with_remedy())},
                 {"error", ErrorOf(with_remedy())},
                 {"present", present}});
  written.Update(disk_.Write(kSummaryFile, {DumpJson(Summary(with_remedy()), 2)}));
  if (!outcome.ok() && !written.ok()) spdlog::warn("{}", Printable(written.message()));
  return with_remedy();
}

Recorder::Json Recorder::Summary(const absl::Status& outcome) const {
  Json summary = {{"schema", kReportSchema},          {"name", plan_.job().name()},
                  {"status", StatusName(outcome)},    {"error", ErrorOf(outcome)},
                  {"epochs", record_.epochs_ended()}, {"examples", position_.examples()},
                  {"updates", position_.version()}};
  Put("train", record_.train(), summary);
  Put("validation", record_.validation(), summary);
  Put("best_validation", record_.best(), summary);
  uint64_t fingerprint =
      RandomBits(record_.train_data().fingerprint(), record_.validation_data().fingerprint());
  if (IsExternal(plan_.job())) {
    // Nothing else tells the runs of two programs apart.
    fingerprint =
        Checksum(absl::StrCat(fingerprint, " ", record_.train_data().rows(), " ",
                              record_.validation_data().rows(), graph_.SerializeAsString()));
  }
  const v1::DeviceMemory& memory = record_.device_memory();
  const std::vector<std::string> reasons = InexactReasons(plan_.job(), record_);
  summary.update(Json{
      {"best_epoch", record_.has_best() ? Json(record_.best_epoch()) : Json()},
      {"best_update",
       record_.has_best() && record_.best_version() > 0 ? Json(record_.best_version()) : Json()},
      {"stopped_early", outcome.ok() && stopped_early()},
      {"examples_per_second", ExamplesPerSecond()},
      {"training_seconds", TrainingSeconds()},
      {"seconds", Seconds()},
      {"time", ToJson(record_.time(), TrainingSeconds())},
      {"staleness_mean",
       Ratio(position_.staleness_sum(), static_cast<double>(position_.version()))},
      {"staleness_max", position_.staleness_max()},
      {"data_fingerprint", absl::StrFormat("%016x", fingerprint)},
      {"workers", record_.workers()},
      {"bytes_pushed", record_.bytes_pushed()},
      {"bytes_pulled", record_.bytes_pulled()},
      {"pushes_shared", record_.pushes_shared()},
      {"device_peak_bytes", memory.peak_bytes()},
      {"device_evictions", memory.evictions()},
      {"device_bytes_uploaded", memory.bytes_uploaded()},
      {"device_bytes_downloaded", memory.bytes_downloaded()},
      {"exact", reasons.empty()},
      {"inexact_reasons", reasons}});
  return summary;
}

double Recorder::TrainingSeconds() const {
  return record_.training_seconds() + (resumed_at_ ? clock_() - *resumed_at_ : 0);
}

void Recorder::Put(const std::string& prefix, const v1::Score& score, Json& json) const {
  const bool exists = score.examples() > 0;
  json[prefix + "_loss"] = exists ? Json(Loss(score)) : Json();
  const std::optional<double> accuracy = Accuracy(plan_.job(), score);
  json[prefix + "_accuracy"] = accuracy ? Json(*accuracy) : Json();
  const std::map<std::string, double> metrics = Metrics(score);
  if (const auto auc = metrics.find(std::string(kAucMetric)); auc != metrics.end()) {
    json[prefix + "_auc"] = auc->second;
  }
  if (!metrics.empty()) json[prefix + "_metrics"] = metrics;
}

void Recorder::Append(std::string_view event, const Json& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  Json line = {{"schema", kReportSchema},
               {"event", event},
               {"time", now.count()},
               {"training_seconds", TrainingSeconds()},
               {"examples", position_.examples()},
               {"updates", position_.version()}};
  line.update(fields);
  journal_.Append(line);
}

}  // namespace accrual

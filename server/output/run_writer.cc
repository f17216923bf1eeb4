#include "server/output/run_writer.h"

#include <absl/strings/str_format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/job.h"
#include "common/tensor/safetensors.h"
#include "server/output/run_folder.h"
#include "server/output/score.h"
#include "server/output/summary.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

constexpr double kSecondsBetweenLines = 1;

nlohmann::ordered_json FieldsOf(const RunWriter::Worker& worker) {
  return {{"worker", worker.title},
          {"name", worker.name},
          {"lanes", worker.lanes},
          {"examples_per_second", worker.examples_per_second}};
}

void AppendMetrics(const v1::Score& score, std::string_view except, std::string& line) {
  for (const auto& [name, mean] : Metrics(score)) {
    if (name != except) absl::StrAppendFormat(&line, "  %s %.4g", Printable(name), mean);
  }
}

}  // namespace

RunWriter::RunWriter(const Runtime& runtime, const v1::Graph& graph, std::string_view constants,
                     const Plan& plan, const v1::Position& position, v1::Record record,
                     bool checkpointed, const Watchers& watchers)
    : disk_(runtime.disk),
      clock_(runtime.clock),
      graph_(WithTableTensors(graph)),
      constants_(constants),
      plan_(plan),
      position_(position),
      record_(std::move(record)),
      on_progress_(watchers.on_progress),
      metrics_log_(disk_, position.version(), record_, watchers.on_lines),
      named_bests_(record_, checkpointed),
      best_file_(disk_, graph_, named_bests_, record_.best_checksum(), constants),
      best_tables_(disk_, graph_, named_bests_, BestId::Of(record_).version),
      created_at_(clock_()),
      fraction_before_(Fraction()),
      at_last_line_(position) {
  if (record_.has_best() &&
      (best_file_.checksum() == 0 || !best_tables_.Holds(record_.best_version()))) {
    lacks_best_ = !checkpointed && record_.best_checksum() != 0;
    if (lacks_best_) return;
    spdlog::warn("{} is not that of epoch {} any more, so the search for the best starts over",
                 Printable(disk_.PathOf(kBestModelFile)), record_.best_epoch());
    record_.clear_best();
  }
}

v1::Record RunWriter::RecordNow(bool with_preprocessing) {
  v1::Preprocessing* left_out = with_preprocessing ? nullptr : record_.release_preprocessing();
  v1::Record copy = record_;
  if (left_out != nullptr) record_.set_allocated_preprocessing(left_out);
  copy.set_best_checksum(best_file_.checksum());
  copy.set_training_seconds(TrainingSeconds());
  copy.set_seconds(Seconds());
  return copy;
}

v1::Record RunWriter::RecordForCheckpoint() {
  best_file_.Flush().IgnoreError();  // There may be space again. End reports it if not.
  v1::Record copy = RecordNow();
  named_bests_.OnCheckpointBegun(BestId::Of(copy));
  RemoveUnnamedBests();
  return copy;
}

v1::Record RunWriter::RecordForStandby(bool with_preprocessing) {
  v1::Record copy = RecordNow(with_preprocessing);
  named_bests_.OnSentToStandby(BestId::Of(copy));
  return copy;
}

void RunWriter::RemoveUnnamedBests() {
  best_file_.RemoveUnnamed();
  best_tables_.RemoveUnnamed();
}

double RunWriter::ExamplesPerSecond() const {
  return Ratio(position_.examples(), TrainingSeconds());
}

void RunWriter::Begin(int64_t incarnation, std::string_view cause) {
  if (plan_.stream()) {
    spdlog::info("training on a stream of {} shard(s)", FormatCount(record_.train_data().shards()));
  } else {
    spdlog::info("training on {} examples an epoch, in {} round(s)",
                 FormatCount(plan_.examples_per_epoch()), FormatCount(plan_.rounds_per_epoch()));
  }
  Json fields = {{"release", kRelease},
                 {"incarnation", incarnation},
                 {"examples_per_epoch", plan_.examples_per_epoch()},
                 {"rounds_per_epoch", plan_.stream() ? 0 : plan_.rounds_per_epoch()}};
  if (!metrics_log_.empty()) fields["cause"] = cause;
  Append(metrics_log_.empty() ? "start" : "resume", fields);
}

void RunWriter::ResumeTraining() {
  if (!resumed_at_) resumed_at_ = clock_();
  if (!began_at_) began_at_ = resumed_at_;
}

void RunWriter::PauseTraining() {
  record_.set_training_seconds(TrainingSeconds());
  resumed_at_.reset();
}

void RunWriter::WorkerJoined(const Worker& worker, int workers) {
  record_.set_workers(std::max(record_.workers(), workers));
  Append("joined", FieldsOf(worker));
}

void RunWriter::WorkerLeft(const Worker& worker, const absl::Status& reason) {
  Json fields = FieldsOf(worker);
  fields["error"] = ErrorOf(reason);
  Append("left", fields);
  last_line_at_.reset();  // The next line shows when training went on.
}

void RunWriter::Checkpointed(int64_t version) {
  named_bests_.OnCheckpointWritten();
  RemoveUnnamedBests();
  Append("checkpoint", {{"version", version}});
}

void RunWriter::Trained(int64_t round, const v1::Score& score) {
  AddScore(score, (*record_.mutable_open_epochs())[plan_.EpochOf(round)]);
  AddScore(score, since_last_line_);
  // A running mean over about a twentieth of an epoch.
  const double weight =
      plan_.stream()
          ? 0.05
          : 20 * Ratio(score.examples(), static_cast<double>(plan_.examples_per_epoch()));
  if (const double loss = Loss(score); !std::isnan(loss)) {
    recent_loss_ = std::lerp(recent_loss_.value_or(loss), loss, std::min(weight, 1.0));
  }
  ReportProgress();
  if (!last_line_at_ || clock_() >= *last_line_at_ + kSecondsBetweenLines) AppendProgress();
}

void RunWriter::AppendProgress() {
  last_line_at_ = clock_();
  const v1::Position before = std::exchange(at_last_line_, position_);
  const double staleness = Ratio(position_.staleness_sum() - before.staleness_sum(),
                                 static_cast<double>(position_.version() - before.version()));
  const v1::Score score = std::exchange(since_last_line_, {});
  Json fields = {{"train_loss", Loss(score)}, {"lr", position_.lr()}, {"staleness", staleness}};
  if (position_.loss_scale() > 0) fields["loss_scale"] = position_.loss_scale();
  if (!score.metrics().empty()) fields["train_metrics"] = Metrics(score);
  Append("progress", fields);
}

// By the limit that is nearest. A stream's epoch counts only once it has ended.
double RunWriter::Fraction() const {
  const v1::Job& job = plan_.job();
  const double epochs =
      plan_.stream() ? static_cast<double>(record_.epochs_ended())
                     : Ratio(position_.examples(), static_cast<double>(plan_.examples_per_epoch()));
  const double updates =
      Ratio(position_.version(), static_cast<double>(job.training().max_updates()));
  return std::min(1.0, std::max(epochs / MaxEpochs(job), updates));
}

void RunWriter::ReportProgress() {
  if (!on_progress_) return;
  const double done = Fraction() - fraction_before_;
  on_progress_({.epoch = static_cast<int>(record_.epochs_ended()) + 1,
                .epochs = plan_.epochs(),
                .fraction = Fraction(),
                .loss = recent_loss_.value_or(0),
                .examples_per_second = ExamplesPerSecond(),
                .seconds_left =
                    done > 0 ? (clock_() - began_at_.value_or(0)) * (1 - Fraction()) / done : 0});
}

// Returns the start of its line in the log.
std::string RunWriter::EndEpoch() {
  const int64_t epoch = record_.epochs_ended();
  *record_.mutable_train() = (*record_.mutable_open_epochs())[epoch];
  record_.mutable_open_epochs()->erase(epoch);
  record_.set_epochs_ended(epoch + 1);
  std::string line = absl::StrFormat("%s  train loss %.4g", FormatEpoch(epoch + 1, plan_.epochs()),
                                     Loss(record_.train()));
  AppendMetrics(record_.train(), "", line);
  return line;
}

void RunWriter::Validated(int64_t version, bool ends_epoch, const std::optional<v1::Score>& score,
                          HostBuffer best) {
  const int64_t epoch = record_.epochs_ended() + 1;
  std::string line = ends_epoch ? EndEpoch() : "update " + FormatCount(version);
  record_.set_validated_version(version);
  if (score) {
    *record_.mutable_validation() = *score;
    CountPatience(*score);
    if (const v1::Script& script = plan_.job().script(); script.has_plateau_metric()) {
      record_.add_plateau_scores(NumberOf(plan_.job(), *score, script.plateau_metric()));
    }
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
    if (const absl::Status status = best_file_.Replace(std::move(best)); !status.ok()) {
      spdlog::warn("{}; it waits in memory", Printable(status.message()));
    }
  }
  spdlog::info("{}", line);
  Json fields = {{"epoch", epoch}, {"version", version}};
  if (ends_epoch) PutScore(plan_.job(), "train", record_.train(), fields);
  PutScore(plan_.job(), "validation", record_.validation(), fields);
  Append(ends_epoch ? "epoch" : "validation", fields);
}

void RunWriter::CountPatience(const v1::Score& score) {
  if (!plan_.job().best().has_patience()) return;
  const bool better = IsBetter(plan_.job(), score, record_.to_beat());
  if (better) *record_.mutable_to_beat() = score;
  record_.set_validations_since_best(better ? 0 : record_.validations_since_best() + 1);
}

absl::Status RunWriter::SaveModels(const std::vector<HostBuffer>& models) {
  if (models.size() > 1)
    RETURN_IF_ERROR(SaveWeights(disk_, kEmaFile, graph_, models[1], constants_));
  if (!constants_.empty()) RETURN_IF_ERROR(SaveWeights(disk_, kTrainedFile, graph_, models[0]));
  return SaveWeights(disk_, kModelFile, graph_, models[0], constants_);
}

// The summary comes last: it is what marks the run as finished.
absl::Status RunWriter::End(absl::Status outcome, const std::vector<HostBuffer>& models,
                            const std::vector<Worker>& workers) {
  PauseTraining();
  if (since_last_line_.examples() > 0) AppendProgress();
  if (outcome.ok() && StoppedEarly(plan_.job(), record_)) {
    spdlog::info("stopping early, {}",
                 record_.stopped() ? "as the script has asked"
                                   : absl::StrCat("after ", record_.validations_since_best(),
                                                  " validation(s) without a better one"));
  }
  if (outcome.ok()) {
    const auto open = record_.open_epochs().find(record_.epochs_ended());
    if (open != record_.open_epochs().end()) *record_.mutable_train() = open->second;
  }
  absl::Status written = best_file_.Flush();
  if (outcome.ok()) {
    named_bests_.OnFinished();
    RemoveUnnamedBests();
  }
  if (outcome.ok()) written.Update(SaveModels(models));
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
  v1::Record record = record_;
  record.set_seconds(Seconds());
  const Json summary = Summary(plan_.job(), graph_, position_, record, with_remedy());
  written.Update(disk_.Write(kSummaryFile, {DumpJson(summary, 2)}));
  if (!outcome.ok() && !written.ok()) spdlog::warn("{}", Printable(written.message()));
  return with_remedy();
}

double RunWriter::TrainingSeconds() const {
  return record_.training_seconds() + (resumed_at_ ? clock_() - *resumed_at_ : 0);
}

void RunWriter::Append(std::string_view event, const Json& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  Json line = {{"schema", kReportSchema},
               {"event", event},
               {"time", now.count()},
               {"training_seconds", TrainingSeconds()},
               {"examples", position_.examples()},
               {"updates", position_.version()}};
  line.update(fields);
  metrics_log_.Append(line);
}

}  // namespace accrual

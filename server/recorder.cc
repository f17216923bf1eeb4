#include "server/recorder.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/safetensors.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace accrual {
namespace {

constexpr double kSecondsBetweenLines = 1;

std::string Dump(const nlohmann::ordered_json& json, int indent) {
  // A path in an error need not be UTF-8.
  return json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

double Ratio(int64_t count, double total) {
  return total > 0 ? static_cast<double>(count) / total : 0;
}

std::string_view StatusName(const absl::Status& outcome) {
  if (outcome.ok()) return "finished";
  return absl::IsCancelled(outcome) ? "interrupted" : "failed";
}

}  // namespace

void Score::Add(const Score& other) {
  totals = {totals.loss + other.totals.loss, totals.correct + other.totals.correct};
  examples += other.examples;
}

Recorder::Recorder(const RunFolder& folder, const v1::Graph& graph, const Plan& plan,
                   const Accrual& accrual, Clock clock, ProgressCallback on_progress)
    : folder_(folder),
      graph_(graph),
      plan_(plan),
      accrual_(accrual),
      clock_(std::move(clock)),
      on_progress_(std::move(on_progress)) {}

absl::Status Recorder::Begin() {
  began_at_ = clock_();
  RETURN_IF_ERROR(folder_.Begin(plan_.job()));
  const std::filesystem::path path = folder_.path() / kMetricsFile;
  metrics_ = FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!metrics_.valid()) return FileError(path, "create it");
  return Append("start", {{"release", kRelease},
                          {"examples_per_epoch", plan_.examples_per_epoch()},
                          {"rounds_per_epoch", plan_.rounds_per_epoch()}});
}

void Recorder::ResumeTraining() {
  if (!resumed_at_) resumed_at_ = clock_();
}

void Recorder::PauseTraining() {
  training_seconds_ = TrainingSeconds();
  resumed_at_.reset();
}

absl::Status Recorder::Trained(int64_t round, const Score& score) {
  open_epochs_[plan_.EpochOf(round)].Add(score);
  since_last_line_.Add(score);
  // A running mean over about a twentieth of an epoch.
  const double weight = 20 * Ratio(score.examples, static_cast<double>(plan_.examples_per_epoch()));
  recent_loss_ =
      std::lerp(recent_loss_.value_or(score.loss()), score.loss(), std::min(weight, 1.0));
  if (accrual_.examples() == 0) return absl::OkStatus();
  ReportProgress();
  if (last_line_at_ && clock_() < *last_line_at_ + kSecondsBetweenLines) return absl::OkStatus();
  last_line_at_ = clock_();
  return Append("progress", {{"train_loss", std::exchange(since_last_line_, {}).loss()},
                             {"lr", accrual_.lr()}});
}

void Recorder::ReportProgress() {
  if (!on_progress_) return;
  const int epochs = plan_.job().training().epochs();
  const double fraction =
      Ratio(accrual_.examples(), static_cast<double>(plan_.examples_per_epoch()) * epochs);
  on_progress_({.epoch = static_cast<int>(epochs_ended_) + 1,
                .epochs = epochs,
                .fraction = fraction,
                .loss = recent_loss_.value_or(0),
                .examples_per_second = Ratio(accrual_.examples(), TrainingSeconds()),
                .seconds_left = (clock_() - began_at_) * (1 - fraction) / fraction});
}

absl::Status Recorder::EndEpoch(int64_t epoch, const Snapshot& snapshot,
                                const std::optional<Score>& validation) {
  epochs_ended_ = epoch + 1;
  const Score train = open_epochs_.extract(epoch).mapped();
  train_ = train;
  validation_ = validation;
  std::string line = absl::StrFormat("epoch %d/%d  train loss %.4g", epochs_ended_,
                                     plan_.job().training().epochs(), train.loss());
  if (validation) {
    absl::StrAppendFormat(&line, "  validation loss %.4g", validation->loss());
    if (has_accuracy()) {
      absl::StrAppendFormat(&line, "  accuracy %.2f%%", 100 * validation->accuracy());
    }
    // Without an accuracy, `correct` is 0 throughout, and the loss decides.
    const auto merit = [](const Score& s) { return std::pair(s.accuracy(), -s.loss()); };
    if (!best_ || merit(*validation) > merit(*best_)) {
      RETURN_IF_ERROR(SaveWeights(folder_.path() / kBestModelFile, graph_, snapshot.weights));
      best_ = validation;
      best_epoch_ = epochs_ended_;
    }
  }
  spdlog::info("{}", line);
  Json fields = {{"epoch", epochs_ended_}, {"version", snapshot.version}};
  AddScore("train", train_, fields);
  AddScore("validation", validation_, fields);
  return Append("epoch", fields);
}

absl::Status Recorder::End(absl::Status outcome, const RunFacts& facts) {
  PauseTraining();
  const Snapshot& current = accrual_.current();
  if (outcome.ok()) outcome = SaveWeights(folder_.path() / kModelFile, graph_, current.weights);

  Json summary = {
      {"schema", kReportSchema},       {"name", plan_.job().name()},
      {"status", StatusName(outcome)}, {"error", outcome.ok() ? Json() : Json(outcome.message())},
      {"epochs", epochs_ended_},       {"examples", accrual_.examples()},
      {"updates", current.version}};
  AddScore("train", train_, summary);
  AddScore("validation", validation_, summary);
  AddScore("best_validation", best_, summary);
  summary.update(Json{
      {"best_epoch", best_ ? Json(best_epoch_) : Json()},
      {"examples_per_second", Ratio(accrual_.examples(), training_seconds_)},
      {"training_seconds", training_seconds_},
      {"seconds", clock_()},
      {"staleness_mean", Ratio(accrual_.staleness().sum, static_cast<double>(current.version))},
      {"staleness_max", accrual_.staleness().max},
      {"data_fingerprint", absl::StrFormat("%016x", facts.data_fingerprint)},
      {"workers", facts.workers},
      {"bytes_pushed", facts.bytes_pushed},
      {"bytes_pulled", facts.bytes_pulled},
      {"device_peak_bytes", facts.device_memory.peak_bytes()},
      {"device_evictions", facts.device_memory.evictions()},
      {"device_bytes_uploaded", facts.device_memory.bytes_uploaded()},
      {"device_bytes_downloaded", facts.device_memory.bytes_downloaded()},
      {"exact", facts.inexact_reasons.empty()},
      {"inexact_reasons", facts.inexact_reasons}});
  const std::string_view name = StatusName(outcome);
  outcome.Update(WriteFile(folder_.path() / kSummaryFile, {Dump(summary, 2)}));
  outcome.Update(Append("end", {{"status", name}}));
  return outcome;
}

double Recorder::TrainingSeconds() const {
  return training_seconds_ + (resumed_at_ ? clock_() - *resumed_at_ : 0);
}

void Recorder::AddScore(const std::string& prefix, const std::optional<Score>& score,
                        Json& json) const {
  json[prefix + "_loss"] = score ? Json(score->loss()) : Json();
  json[prefix + "_accuracy"] = score && has_accuracy() ? Json(score->accuracy()) : Json();
}

absl::Status Recorder::Append(std::string_view event, const Json& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  Json line = {{"schema", kReportSchema},
               {"event", event},
               {"time", now.count()},
               {"training_seconds", TrainingSeconds()},
               {"examples", accrual_.examples()},
               {"updates", accrual_.current().version}};
  line.update(fields);
  return WriteAll(metrics_, Dump(line, -1), folder_.path() / kMetricsFile);
}

}  // namespace accrual

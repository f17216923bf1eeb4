#include "server/output/summary.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <nlohmann/json.hpp>

#include "common/base/random.h"
#include "common/job/job.h"
#include "common/tensor/auc.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"
#include "server/output/score.h"

namespace accrual {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const v1::TimeSplit& time, double total) {
  const double busy = time.data() + time.compute() + time.push() + time.update() + time.pull();
  return {{"data", time.data()},     {"compute", time.compute()},
          {"push", time.push()},     {"wait", std::max(0.0, total - busy)},
          {"update", time.update()}, {"pull", time.pull()}};
}

// Why a repeat of the job could give other bytes.
std::vector<std::string> InexactReasons(const v1::Job& job, const v1::Record& record) {
  std::vector<std::string> reasons(record.departures().begin(), record.departures().end());
  for (std::string& reason : InexactSettings(job)) reasons.push_back(std::move(reason));
  if (record.platforms_size() > 1) {
    reasons.push_back("workers of several kinds: " + absl::StrJoin(record.platforms(), "; "));
  }
  return reasons;
}

}  // namespace

Json Summary(const v1::Job& job, const v1::Graph& graph, const v1::Position& position,
             const v1::Record& record, const absl::Status& outcome) {
  Json summary = {{"schema", kReportSchema},         {"name", job.name()},
                  {"status", StatusName(outcome)},   {"error", ErrorOf(outcome)},
                  {"epochs", record.epochs_ended()}, {"examples", position.examples()},
                  {"updates", position.version()}};
  if (absl::IsUnavailable(outcome)) summary["workers_wait"] = true;
  PutScore(job, "train", record.train(), summary);
  PutScore(job, "validation", record.validation(), summary);
  PutScore(job, "best_validation", record.best(), summary);
  uint64_t fingerprint =
      RandomBits(record.train_data().fingerprint(), record.validation_data().fingerprint());
  if (IsExternal(job)) {
    // Nothing else tells the runs of two programs apart.
    fingerprint =
        Checksum(absl::StrCat(fingerprint, " ", record.train_data().rows(), " ",
                              record.validation_data().rows(), graph.SerializeAsString()));
  }
  const v1::DeviceMemory& memory = record.device_memory();
  const std::vector<std::string> reasons = InexactReasons(job, record);
  summary.update(Json{
      {"best_epoch", record.has_best() ? Json(record.best_epoch()) : Json()},
      {"best_update",
       record.has_best() && record.best_version() > 0 ? Json(record.best_version()) : Json()},
      {"stopped_early", outcome.ok() && StoppedEarly(job, record)},
      {"examples_per_second", Ratio(position.examples(), record.training_seconds())},
      {"training_seconds", record.training_seconds()},
      {"seconds", record.seconds()},
      {"time", ToJson(record.time(), record.training_seconds())},
      {"staleness_mean", Ratio(position.staleness_sum(), static_cast<double>(position.version()))},
      {"staleness_max", position.staleness_max()},
      {"data_fingerprint", absl::StrFormat("%016x", fingerprint)},
      {"workers", record.workers()},
      {"bytes_pushed", record.bytes_pushed()},
      {"bytes_pulled", record.bytes_pulled()},
      {"pushes_shared", record.pushes_shared()},
      {"device_peak_bytes", memory.peak_bytes()},
      {"device_evictions", memory.evictions()},
      {"device_bytes_uploaded", memory.bytes_uploaded()},
      {"device_bytes_downloaded", memory.bytes_downloaded()},
      {"audited_rounds", record.audited_rounds()},
      {"faulty_workers", record.faulty_workers()},
      {"exact", reasons.empty()},
      {"inexact_reasons", reasons}});
  return summary;
}

void PutScore(const v1::Job& job, const std::string& prefix, const v1::Score& score, Json& json) {
  const bool exists = score.examples() > 0;
  json[prefix + "_loss"] = exists ? Json(Loss(score)) : Json();
  const std::optional<double> accuracy = Accuracy(job, score);
  json[prefix + "_accuracy"] = accuracy ? Json(*accuracy) : Json();
  const std::map<std::string, double> metrics = Metrics(score);
  if (const auto auc = metrics.find(std::string(kAucMetric)); auc != metrics.end()) {
    json[prefix + "_auc"] = auc->second;
  }
  if (!metrics.empty()) json[prefix + "_metrics"] = metrics;
}

bool StoppedEarly(const v1::Job& job, const v1::Record& record) {
  return (OutOfPatience(job, record) || record.stopped()) && record.epochs_ended() < MaxEpochs(job);
}

double Ratio(int64_t count, double total) {
  return total > 0 ? static_cast<double>(count) / total : 0;
}

std::string_view StatusName(const absl::Status& outcome) {
  if (outcome.ok()) return "finished";
  return absl::IsCancelled(outcome) ? "interrupted" : "failed";
}

Json ErrorOf(const absl::Status& status) { return status.ok() ? Json() : Json(status.message()); }

}  // namespace accrual

#include "server/monitoring/metrics.h"

#include <absl/strings/str_cat.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>

#include "common/base/text.h"
#include "common/base/version.h"

namespace accrual {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Gauges {
 public:
  template <typename Number>
  void Add(std::string_view name, const char* help, Number value, Labels labels = {}) {
    const std::string full_name = absl::StrCat("accrual_", name);
    auto family = std::ranges::find(families_, full_name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      family = families_.insert(family, {full_name, help, prometheus::MetricType::Gauge, {}});
    }
    prometheus::ClientMetric& metric = family->metric.emplace_back();
    metric.label = std::move(labels);
    metric.gauge.value = static_cast<double>(value);
  }

  void Add(std::string_view name, const char* help, std::optional<double> value) {
    if (value) Add(name, help, *value);
  }

  std::string ToText() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddProgress(const v1::JobStatus& status, Gauges& gauges) {
  gauges.Add("epoch", "The epoch in progress, from 1.", status.epoch());
  gauges.Add("round", "The round in progress, from 1.", status.round());
  gauges.Add("rounds", "The rounds of the whole job.", status.rounds());
  gauges.Add("examples", "Examples that the model includes.", status.examples());
  gauges.Add("examples_per_second", "The mean over the training time.",
             status.examples_per_second());
  gauges.Add("staleness_mean", "Updates that a contribution missed.", status.staleness_mean());
  gauges.Add("staleness_max", "The most that one missed.", status.staleness_max());
  gauges.Add("checkpoint_updates", "Updates in the newest checkpoint.",
             status.checkpoint().updates());
  gauges.Add("checkpoint_age_seconds", "Since the newest checkpoint.",
             status.checkpoint().seconds_ago());
  gauges.Add("checkpoint_failing", "1 if the latest attempt failed.",
             !status.checkpoint_error().empty());
  gauges.Add("audited_rounds", "Rounds that other workers have repeated.", status.audited_rounds());
}

void AddWorkers(const v1::JobStatus& status, Gauges& gauges) {
  gauges.Add("workers", "Workers that are connected.", status.workers_size());
  for (const v1::JobStatus::Worker& worker : status.workers()) {
    const Labels labels = {{"id", absl::StrCat(worker.id())}, {"worker", worker.name()}};
    gauges.Add("worker_lanes", "Assignments that it runs at once.", worker.lanes(), labels);
    gauges.Add("worker_examples_per_second", "Its speed with all lanes busy.",
               worker.examples_per_second(), labels);
    gauges.Add("worker_silent_seconds", "Since it was last heard.", worker.seconds_since_contact(),
               labels);
    gauges.Add("worker_stalled_seconds", "Since its work last moved, once it counts as stalled.",
               worker.seconds_stalled(), labels);
  }
}

void AddTables(const v1::JobStatus& status, Gauges& gauges) {
  for (const v1::JobStatus::Table& table : status.tables()) {
    const Labels labels = {{"table", Printable(table.name())}};
    gauges.Add("table_rows", "Rows on all shards.", table.rows(), labels);
    gauges.Add("table_counters", "Keys that are below min_count.", table.counters(), labels);
    gauges.Add("table_bytes", "Its memory on all shards.", table.bytes(), labels);
    gauges.Add("table_hits", "Rows that were pulled, in this incarnation.", table.hits(), labels);
    gauges.Add("table_misses", "Pulled keys that had no row.", table.misses(), labels);
  }
}

}  // namespace

std::string FormatMetrics(const v1::JobStatus& status, const History::Latest& latest) {
  Gauges gauges;
  gauges.Add("info", "Always 1.", 1,
             {{"name", Printable(status.name())},
              {"release", std::string(kRelease)},
              {"shard", absl::StrCat(status.shard())}});
  gauges.Add("shards", "Servers that share the model.", status.shards());
  gauges.Add("incarnation", "Rises with each takeover or return to a checkpoint.",
             status.incarnation());
  gauges.Add("updates", "Updates that the model includes.", status.updates());
  for (const v1::JobStatus::Standby& standby : status.standbys()) {
    gauges.Add("standby_ready", "1 if that shard's standby can take over.", standby.ready(),
               {{"shard", absl::StrCat(standby.shard())}});
  }
  // A standby does not train, and must raise no alert for that.
  if (status.shard() > 0 || !status.primary().empty()) return gauges.ToText();
  gauges.Add("training", "1 while it trains, 0 while it waits or has stalled.",
             status.state().starts_with("training"));
  gauges.Add("epochs", "The epochs of the whole job.", status.epochs());
  if (status.has_checkpoint()) AddProgress(status, gauges);
  gauges.Add("train_loss", "Over about the last second.", latest.train_loss);
  gauges.Add("learning_rate", "Of a recent update.", latest.learning_rate);
  gauges.Add("validation_loss", "After the last epoch.", latest.validation_loss);
  gauges.Add("validation_accuracy", "After the last epoch, from 0 to 1.",
             latest.validation_accuracy);
  for (const auto& [name, value] : latest.train_metrics) {
    gauges.Add("train_metric", "The user's own, over about the last second.", value,
               {{"metric", name}});
  }
  for (const auto& [name, value] : latest.validation_metrics) {
    gauges.Add("validation_metric", "The user's own, after the last epoch.", value,
               {{"metric", name}});
  }
  AddWorkers(status, gauges);
  AddTables(status, gauges);
  return gauges.ToText();
}

}  // namespace accrual

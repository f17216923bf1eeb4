#include "server/output/score.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/base/text.h"
#include "common/job/job.h"

namespace accrual {
namespace {

constexpr size_t kMaxMetrics = 64;
constexpr size_t kMaxNameBytes = 100;
// Workers may differ in their names, and a record must not grow without bound.
constexpr size_t kMaxMetricsOfAll = 4 * kMaxMetrics;

bool IsWeight(double weight) { return std::isfinite(weight) && weight >= 0; }

// `Sum` is a v1::Score or a v1::Metric.
template <typename Sum>
double WeightOf(const Sum& sum) {
  return sum.has_weight() ? sum.weight() : static_cast<double>(sum.examples());
}

template <typename Sum>
void AddTerms(const Sum& part, Sum& total) {
  if (part.has_weight() || total.has_weight()) total.set_weight(WeightOf(total) + WeightOf(part));
  total.set_examples(total.examples() + part.examples());
}

std::map<std::string, double> NumbersOf(const v1::Job& job, const v1::Score& score) {
  std::map<std::string, double> numbers = Metrics(score);
  numbers["loss"] = Loss(score);
  if (const std::optional<double> accuracy = Accuracy(job, score)) numbers["accuracy"] = *accuracy;
  return numbers;
}

// The higher, the better.
std::pair<double, double> Merit(const v1::Job& job, const v1::Score& score) {
  const v1::Best& best = job.best();
  if (!best.has_metric()) return {Accuracy(job, score).value_or(-INFINITY), -Loss(score)};
  const double value = NumberOf(job, score, best.metric());
  return {best.mode() == v1::Best::MAX ? value : -value, 0};
}

}  // namespace

absl::Status CheckTrailer(const v1::Trailer& trailer, int assignments) {
  if ((!trailer.weights().empty() && trailer.weights_size() != assignments) ||
      !std::ranges::all_of(trailer.weights(), IsWeight)) {
    return absl::FailedPreconditionError(
        "a trailer takes no weights, or a finite one of at least 0 for each assignment");
  }
  const auto valid = [](const auto& entry) {
    return entry.first.size() <= kMaxNameBytes && IsWeight(entry.second.weight()) &&
           entry.second.examples() > 0 && entry.second.examples() < int64_t{1} << 40;
  };
  if (trailer.metrics().size() <= kMaxMetrics && std::ranges::all_of(trailer.metrics(), valid)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("a trailer takes ", kMaxMetrics,
                   " metrics, each with examples and a name of up to ", kMaxNameBytes, " bytes"));
}

v1::Score ScoreOf(const v1::Trailer& trailer, int64_t examples) {
  v1::Score score;
  score.set_loss(trailer.loss());
  score.set_correct(trailer.correct());
  score.set_examples(examples);
  for (const double weight : trailer.weights()) score.set_weight(score.weight() + weight);
  *score.mutable_metrics() = trailer.metrics();
  return score;
}

void AddScore(const v1::Score& part, v1::Score& total) {
  total.set_loss(total.loss() + part.loss());
  total.set_correct(total.correct() + part.correct());
  AddTerms(part, total);
  for (const auto& [name, metric] : part.metrics()) {
    if (total.metrics().size() >= kMaxMetricsOfAll && !total.metrics().contains(name)) continue;
    v1::Metric& sum = (*total.mutable_metrics())[name];
    sum.set_sum(sum.sum() + metric.sum());
    AddTerms(metric, sum);
  }
}

double Loss(const v1::Score& score) { return score.loss() / WeightOf(score); }

std::optional<double> Accuracy(const v1::Job& job, const v1::Score& score) {
  if (score.examples() == 0 || job.loss() == v1::Job::MSE) return std::nullopt;
  if (!IsExternal(job)) return score.correct() / static_cast<double>(score.examples());
  const std::map<std::string, double> metrics = Metrics(score);
  const auto found = metrics.find("accuracy");
  if (found == metrics.end() || !std::isfinite(found->second)) return std::nullopt;
  return found->second;
}

std::map<std::string, double> Metrics(const v1::Score& score) {
  std::map<std::string, double> means;
  for (const auto& [name, metric] : score.metrics()) {
    means[name] = metric.sum() / WeightOf(metric);
  }
  return means;
}

double NumberOf(const v1::Job& job, const v1::Score& validation, const std::string& name) {
  const std::map<std::string, double> numbers = NumbersOf(job, validation);
  const auto found = numbers.find(name);
  return found != numbers.end() ? found->second : NAN;
}

absl::Status CheckHasBestMetric(const v1::Job& job, const v1::Score& validation) {
  const std::map<std::string, double> numbers = NumbersOf(job, validation);
  for (const auto& [key, name] : {std::pair{"best.metric", job.best().metric()},
                                  {"ReduceLROnPlateau's metric", job.script().plateau_metric()}}) {
    if (name.empty() || numbers.contains(name)) continue;
    const auto names = std::views::keys(numbers);
    return absl::AbortedError(
        Printable(absl::StrCat(key, " is '", name, "', and the validation gave only ",
                               absl::StrJoin(names.begin(), names.end(), ", "),
                               "; name one of those, or let `validate` or `score` return it")));
  }
  return absl::OkStatus();
}

bool IsBetter(const v1::Job& job, const v1::Score& validation, const v1::Score& other) {
  const std::pair<double, double> merit = Merit(job, validation);
  if (std::isnan(merit.first) || std::isnan(merit.second)) return false;
  return other.examples() == 0 || merit > Merit(job, other);
}

}  // namespace accrual

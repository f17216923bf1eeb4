// Scores: sums over examples, the means that they give, and their ranking by the job's `best`.
#pragma once

#include <absl/status/status.h>

#include <map>
#include <optional>
#include <string>

#include "proto/checkpoint.pb.h"

namespace accrual {

// An error is the worker's fault.
absl::Status CheckTrailer(const v1::Trailer& trailer, int assignments);

v1::Score ScoreOf(const v1::Trailer& trailer, int64_t examples);
void AddScore(const v1::Score& part, v1::Score& total);

// NaN if the score has no weight.
double Loss(const v1::Score& score);
// An external model has one only if its program reports a metric of that name.
std::optional<double> Accuracy(const v1::Job& job, const v1::Score& score);
std::map<std::string, double> Metrics(const v1::Score& score);

// NaN if the validation has none of that name.
double NumberOf(const v1::Job& job, const v1::Score& validation, const std::string& name);

// Fails if the validation lacks the metric that best.metric names, or that a scheduler follows.
absl::Status CheckHasBestMetric(const v1::Job& job, const v1::Score& validation);

// `other` may be empty. NaN is never the better.
bool IsBetter(const v1::Job& job, const v1::Score& validation, const v1::Score& other);

inline bool OutOfPatience(const v1::Job& job, const v1::Record& record) {
  return job.best().has_patience() && record.validations_since_best() >= job.best().patience();
}

}  // namespace accrual

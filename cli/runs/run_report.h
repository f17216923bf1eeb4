#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/base/disk.h"
#include "proto/job.pb.h"

namespace accrual {

// What a run that has ended left in its folder.
struct RunReport {
  struct Validation {
    double training_seconds = 0;
    double accuracy = 0;
  };

  std::filesystem::path folder;
  v1::Job job;
  std::string status;
  std::string data_fingerprint;
  int64_t examples = 0;
  int64_t updates = 0;
  std::optional<double> train_loss;
  std::optional<double> validation_loss;
  std::optional<double> validation_accuracy;
  double examples_per_second = 0;
  double staleness_mean = 0;
  int64_t staleness_max = 0;
  std::vector<Validation> validations;  // Those with an accuracy, in order.
};

absl::StatusOr<RunReport> ReadRunReport(const Disk& disk);

// One line.
std::string DescribeResult(const RunReport& report);

}  // namespace accrual

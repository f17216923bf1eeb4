#include "cli/runs/run_report.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using Json = nlohmann::json;

// Calls `read` on each of the file's objects.
template <typename Read>
absl::Status ReadObjects(const Disk& disk, std::string_view name, bool one_a_line, Read read) {
  const std::string path = disk.PathOf(name);
  ASSIGN_OR_RETURN(const Bytes file, disk.Read(name));
  std::vector<std::string_view> objects = {file.view};
  if (one_a_line) objects = absl::StrSplit(file.view, '\n', absl::SkipWhitespace());
  try {
    for (const std::string_view text : objects) {
      const Json json = Json::parse(text);
      if (json.at("schema").get<int>() > kReportSchema) {
        return BadInput(path, ": was written by a newer release; upgrade accrual");
      }
      read(json);
    }
  } catch (const Json::exception& error) {
    return BadInput(path, ": is damaged (", error.what(), "); restore it, or train again");
  }
  return absl::OkStatus();
}

std::optional<double> NumberOrNull(const Json& json, const char* key) {
  const Json& value = json.at(key);
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

}  // namespace

absl::StatusOr<RunReport> ReadRunReport(const Disk& disk) {
  ASSIGN_OR_RETURN(const JobFile file, LoadStoredJob(disk));
  if (!disk.Has(kSummaryFile)) {
    return BadInput(disk.PathOf(""), ": has no ", kSummaryFile, "; wait for the run to end");
  }
  RunReport report;
  report.folder = disk.PathOf("");
  report.job = file.job;
  RETURN_IF_ERROR(ReadObjects(disk, kSummaryFile, false, [&](const Json& summary) {
    summary.at("status").get_to(report.status);
    summary.at("data_fingerprint").get_to(report.data_fingerprint);
    summary.at("examples").get_to(report.examples);
    summary.at("updates").get_to(report.updates);
    summary.at("examples_per_second").get_to(report.examples_per_second);
    summary.at("staleness_mean").get_to(report.staleness_mean);
    summary.at("staleness_max").get_to(report.staleness_max);
    report.train_loss = NumberOrNull(summary, "train_loss");
    report.validation_loss = NumberOrNull(summary, "validation_loss");
    report.validation_accuracy = NumberOrNull(summary, "validation_accuracy");
  }));
  RETURN_IF_ERROR(ReadObjects(disk, kMetricsFile, true, [&](const Json& line) {
    if (line.at("event") != "epoch" && line.at("event") != "validation") return;
    if (const std::optional<double> accuracy = NumberOrNull(line, "validation_accuracy")) {
      report.validations.push_back({line.at("training_seconds").get<double>(), *accuracy});
    }
  }));
  return report;
}

std::string DescribeResult(const RunReport& report) {
  std::string line =
      absl::StrFormat("%s: %s examples, %s updates, %s examples/s", Printable(report.status),
                      FormatCount(report.examples), FormatCount(report.updates),
                      FormatCount(std::llround(report.examples_per_second)));
  if (report.train_loss) absl::StrAppendFormat(&line, ", train loss %.4g", *report.train_loss);
  if (report.validation_accuracy) {
    absl::StrAppendFormat(&line, ", validation accuracy %.2f%%", 100 * *report.validation_accuracy);
  } else if (report.validation_loss) {
    absl::StrAppendFormat(&line, ", validation loss %.4g", *report.validation_loss);
  }
  return line + "\n";
}

}  // namespace accrual

// A job's output folder: who may use it, and whether a job may go on in it.
#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

#include "common/base/disk.h"
#include "common/job/job.h"
#include "proto/job.pb.h"

namespace accrual {

inline constexpr std::string_view kJobFile = "job.yaml";
inline constexpr std::string_view kModelFile = "model.safetensors";
inline constexpr std::string_view kBestModelFile = "best.safetensors";
inline constexpr std::string_view kTrainedFile = "trained.safetensors";
inline constexpr std::string_view kEmaFile = "ema.safetensors";
inline constexpr std::string_view kMetricsFile = "metrics.jsonl";
inline constexpr std::string_view kSummaryFile = "summary.json";
inline constexpr std::string_view kReportFile = "report.html";

// How a job file and a page that Accrual wrote start.
inline constexpr std::string_view kJobHeader =
    "# Written by accrual: the job as it ran, with every default.\n";
inline constexpr std::string_view kPageHeader = "<!doctype html><!-- Written by accrual. -->\n";

// The version of summary.json and metrics.jsonl. Adding a key does not raise it.
inline constexpr int kReportSchema = 1;

inline constexpr std::string_view kHowToResume =
    "the same command, without any --overwrite, resumes the job";

inline absl::Status Interrupted() {
  return absl::CancelledError(absl::StrCat("interrupted; ", kHowToResume));
}

// For a command that was given a damaged file, and ends with 2.
inline absl::Status DamageAsBadInput(const absl::Status& status) {
  return absl::IsDataLoss(status) ? absl::InvalidArgumentError(status.message()) : status;
}
template <typename T>
absl::StatusOr<T> DamageAsBadInput(absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return DamageAsBadInput(result.status());
}

// The job of the run in that folder.
absl::StatusOr<JobFile> LoadStoredJob(const Disk& disk);

// An empty object if there is none, or it is damaged.
nlohmann::json ReadSummary(const Disk& disk);

// Creates the folder if needed. While the result lives, no other process can serve that shard
// from it, and gets kUnavailable.
absl::StatusOr<FileDescriptor> LockShard(const std::filesystem::path& folder, int shard);

// Fails if a run would replace a file that no run wrote.
absl::Status CheckNoOwnFiles(const Disk& disk);

// Whether report.html is there, and was not written by a run.
bool HoldsOwnReport(const Disk& disk);

struct StoredRun {
  v1::Job job;
  bool finished = false;
};

// Empty if the folder holds no run, or one that failed before it had weights or workers to keep.
absl::StatusOr<std::optional<StoredRun>> FindStoredRun(const Disk& disk);

// The differences that keep `job` from continuing a run of `stored`. Other paths, and raised epochs
// or updates, do not count.
std::vector<std::string> ResumeDifferences(const v1::Job& stored, v1::Job job);
// The error for such differences, with the remedies.
absl::Status DifferentJob(const Disk& disk, const std::vector<std::string>& differences);
absl::Status CheckSameJob(const Disk& disk, const v1::Job& stored, const v1::Job& job);

// Removes the earlier run's results and checkpoints, apart from the files of checkpoint `spared`.
absl::Status ClearFolder(Disk& disk, std::string_view spared);
// Whether the folder has a job.yaml that says anything else.
bool HoldsOtherText(const Disk& disk, const v1::Job& job);
// Makes the folder that of an unfinished run of `job`, which was `before` at its checkpoint.
absl::Status ReopenFolder(Disk& disk, const v1::Job& job, const v1::Job& before);

}  // namespace accrual

// A job's output folder: who may use it, and whether a job may go on in it.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string_view>

#include "common/disk.h"
#include "common/job.h"
#include "proto/job.pb.h"

namespace accrual {

inline constexpr std::string_view kJobFile = "job.yaml";
inline constexpr std::string_view kModelFile = "model.safetensors";
inline constexpr std::string_view kBestModelFile = "best.safetensors";
inline constexpr std::string_view kMetricsFile = "metrics.jsonl";
inline constexpr std::string_view kSummaryFile = "summary.json";

// The version of summary.json and metrics.jsonl. Adding a key does not raise it.
inline constexpr int kReportSchema = 1;

// The job of the run in `folder`.
absl::StatusOr<JobFile> LoadStoredJob(const std::filesystem::path& folder);

// Creates the folder if needed. While the result lives, no other process can serve that shard
// from it.
absl::StatusOr<FileDescriptor> LockShard(const std::filesystem::path& folder, int shard);

// Fails if a run would replace a file that no run wrote.
absl::Status CheckNoOwnFiles(const Disk& disk);

struct StoredRun {
  v1::Job job;
  bool finished = false;
  // It ended before it had weights to keep, so a mended job may replace it.
  bool false_start = false;
};

// Empty if the folder holds no run.
absl::StatusOr<std::optional<StoredRun>> FindStoredRun(const Disk& disk);

// The differences that keep `job` from continuing a run of `stored`. Paths are none of them, nor
// are raised epochs.
std::vector<std::string> ResumeDifferences(const v1::Job& stored, v1::Job job);
// The error for such differences, with the ways on.
absl::Status DifferentJob(const Disk& disk, const std::vector<std::string>& differences);
absl::Status CheckSameJob(const Disk& disk, const v1::Job& stored, const v1::Job& job);

// Removes the earlier run's results and checkpoints.
absl::Status ClearFolder(Disk& disk);
// Makes the folder that of an unfinished run of `job`.
absl::Status ReopenFolder(Disk& disk, const v1::Job& job);

}  // namespace accrual

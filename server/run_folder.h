#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string_view>

#include "common/files.h"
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

// A job's output folder, locked against other servers for as long as this lives.
class RunFolder {
 public:
  // Creates the folder if needed, and changes none of the results in it.
  static absl::StatusOr<RunFolder> Lock(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  // The job whose model, finished or not, the folder holds.
  absl::StatusOr<std::optional<v1::Job>> StoredJob() const;
  // Fails if `job` would replace another job's model. Returns whether it has already finished.
  absl::StatusOr<bool> CheckSameJob(const v1::Job& job) const;

  // Removes earlier results, and writes the resolved job.
  absl::Status Begin(const v1::Job& job) const;

 private:
  RunFolder(std::filesystem::path path, FileDescriptor lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  bool Has(std::string_view file) const;

  std::filesystem::path path_;
  FileDescriptor lock_;
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/store/object_url.h"
#include "common/store/remote_files.h"

namespace accrual {

// The files that a job names, on a disk or under s3://. Copies share what has been seen of the
// buckets, and threads may share one.
class InputFiles {
 public:
  // For a command that someone waits for: it gives up on a store within seconds.
  InputFiles();
  explicit InputFiles(RemoteFiles::Options options);
  // For a job's processes, which outlast an outage.
  static InputFiles Patient() { return InputFiles({Patience::Long()}); }

  absl::StatusOr<Bytes> Map(const std::filesystem::path& path) const;
  // In a bucket, only of what has been found by a list or by RemoteFiles::Exists.
  bool IsFolder(const std::filesystem::path& path) const;
  // Sorted bytewise.
  absl::StatusOr<std::vector<std::string>> Names(const std::filesystem::path& folder) const;
  // False if it cannot tell.
  bool IsEmptyFile(const std::filesystem::path& path) const;
  // The matches of a pattern as glob(3) takes it, sorted bytewise.
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) const;

  RemoteFiles& remote() const { return *remote_; }

 private:
  std::shared_ptr<RemoteFiles> remote_;
};

}  // namespace accrual

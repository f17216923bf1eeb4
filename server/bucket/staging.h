// Local room for files on their way to a bucket, or from it.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <mutex>
#include <string_view>

#include "common/base/files.h"

namespace accrual {

// It only grows, so its first bytes are a snapshot. It holds no descriptor, since thousands may
// wait.
class StagedFile {
 public:
  // Removes the file at its end, unless that is `borrowed`.
  explicit StagedFile(std::filesystem::path path, bool borrowed = false)
      : path_(std::move(path)), borrowed_(borrowed) {}
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  const std::filesystem::path& path() const { return path_; }

  // Threads may fill different ranges at once.
  absl::Status WriteAt(size_t offset, std::string_view bytes) const;
  absl::Status Sync() const;
  // Its first `size` bytes, which outlive it.
  absl::StatusOr<Bytes> Map(size_t size) const;

 private:
  const std::filesystem::path path_;
  const bool borrowed_;
};

// A folder of this process's own, which it makes at the first use and removes at its end. It then
// also removes those that killed processes have left. Threads may share it.
class Staging {
 public:
  // With an empty `root`, it is in the user's cache, or else among the temporary files.
  explicit Staging(std::filesystem::path root) : root_(std::move(root)) {}
  ~Staging();

  // The folder that all processes share.
  absl::StatusOr<std::filesystem::path> Root();
  absl::StatusOr<std::shared_ptr<StagedFile>> NewFile();

 private:
  absl::Status Open();  // Needs the lock.

  std::mutex mutex_;
  std::filesystem::path root_;
  std::filesystem::path own_;
  FileDescriptor in_use_;  // Its flock shows that `own_` has an owner.
  int64_t files_ = 0;
};

}  // namespace accrual

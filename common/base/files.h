#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace accrual {

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return number_; }
  bool valid() const { return number_ >= 0; }

 private:
  int number_;
};

// Read-only bytes, and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;

  static Bytes Of(std::string text) {
    const auto owner = std::make_shared<const std::string>(std::move(text));
    return {*owner, owner};
  }
};

// "PATH: cannot ACTION: REASON", from errno.
absl::Status FileError(const std::filesystem::path& path, std::string_view action);

// Maps a regular file. Failures count as bad input.
absl::StatusOr<Bytes> MapFile(const std::filesystem::path& path);
absl::StatusOr<Bytes> MapFile(const FileDescriptor& file, const std::filesystem::path& path);

// Reads a small file, which may be a pipe. Failures count as bad input.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes);

absl::Status WriteAll(const FileDescriptor& file, std::string_view bytes,
                      const std::filesystem::path& path);

// What WriteFile adds to the name until the file is whole.
inline constexpr std::string_view kPartialSuffix = ".partial";

// Replaces `path` with the joined parts, atomically, even across a power loss.
absl::Status WriteFile(const std::filesystem::path& path,
                       const std::vector<std::string_view>& parts);

// For a path that the user names: as WriteFile, but a link, a pipe or a terminal is not replaced.
absl::Status WriteThrough(const std::filesystem::path& path, std::string_view bytes);

// Makes a folder's entries survive a power loss.
absl::Status SyncFolder(const std::filesystem::path& path);

// Expands ${VAR}, ${VAR:-default} and a leading ~/, and starts a relative result at `root`.
absl::StatusOr<std::filesystem::path> ExpandPath(std::string_view text,
                                                 const std::filesystem::path& root);

}  // namespace accrual

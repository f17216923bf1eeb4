#include "common/base/files.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "common/base/status.h"

namespace accrual {
namespace {

absl::Status CannotRead(const std::filesystem::path& path) {
  const bool missing = errno == ENOENT;
  return BadInput(FileError(path, "read it").message(), missing ? "; check the path" : "");
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (valid()) close(number_);
}

absl::Status FileError(const std::filesystem::path& path, std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  return absl::UnavailableError(absl::StrCat(path.string(), ": cannot ", action, ": ", reason));
}

absl::StatusOr<Bytes> MapFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  return MapFile(FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)), path);
}

absl::StatusOr<Bytes> MapFile(const FileDescriptor& file, const std::filesystem::path& path) {
  struct stat status{};
  if (!file.valid() || fstat(file.get(), &status) != 0) return CannotRead(path);
  if (!S_ISREG(status.st_mode)) {
    return BadInput(path.string(), ": is a folder, pipe or device; name a regular file");
  }
  const size_t size = status.st_size;
  if (size == 0) return Bytes{};
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) return CannotRead(path);
  return Bytes{{static_cast<const char*>(data), size},
               std::shared_ptr<void>(data, [size](void* mapping) { munmap(mapping, size); })};
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return CannotRead(path);
  std::string text;
  std::array<char, 16384> block{};
  while (text.size() <= max_bytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()));
    if (count < 0) return CannotRead(path);
    if (count == 0) return text;
    text.append(block.data(), count);
  }
  return BadInput(path.string(), ": is larger than ", max_bytes, " bytes; is it the right file?");
}

absl::Status WriteAll(const FileDescriptor& file, std::string_view bytes,
                      const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
    if (count < 0) return FileError(path, "write it");
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status WriteFile(const std::filesystem::path& path,
                       const std::vector<std::string_view>& parts) {
  const std::string partial = absl::StrCat(path.string(), kPartialSuffix);
  const FileDescriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return FileError(path, "create it");
  absl::Cleanup remove_partial = [&] { unlink(partial.c_str()); };
  for (const std::string_view part : parts) RETURN_IF_ERROR(WriteAll(file, part, path));
  if (fsync(file.get()) != 0) return FileError(path, "write it");
  if (rename(partial.c_str(), path.c_str()) != 0) return FileError(path, "replace it");
  std::move(remove_partial).Cancel();

  return SyncFolder(path.has_parent_path() ? path.parent_path() : ".");
}

absl::Status WriteThrough(const std::filesystem::path& path, std::string_view bytes) {
  std::error_code ignored;
  if (!std::filesystem::is_other(path, ignored) && !std::filesystem::is_symlink(path, ignored)) {
    return WriteFile(path, {bytes});
  }
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  return file.valid() ? WriteAll(file, bytes, path) : FileError(path, "open it");
}

absl::Status SyncFolder(const std::filesystem::path& path) {
  const FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and say EINVAL.
  if (folder.valid() && fsync(folder.get()) != 0 && errno != EINVAL) {
    return FileError(path, "sync it");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::filesystem::path> ExpandPath(std::string_view text,
                                                 const std::filesystem::path& root) {
  std::string_view rest = text;
  const std::string spelled_out =
      absl::ConsumePrefix(&rest, "~/") ? absl::StrCat("${HOME}/", rest) : std::string(rest);
  rest = spelled_out;
  std::string expanded;
  for (size_t open = rest.find("${"); open != std::string_view::npos; open = rest.find("${")) {
    const size_t close = rest.find('}', open);
    if (close == std::string_view::npos) return BadInput("'", text, "' lacks a closing '}'");
    const std::vector<std::string> parts =
        absl::StrSplit(rest.substr(open + 2, close - open - 2), absl::MaxSplits(":-", 1));
    const char* value = std::getenv(parts[0].c_str());
    if (value == nullptr || *value == '\0') {
      if (parts.size() == 1) {
        return BadInput("'", text, "' needs the environment variable ", parts[0], "; set it");
      }
      value = parts[1].c_str();
    }
    absl::StrAppend(&expanded, rest.substr(0, open), value);
    rest.remove_prefix(close + 1);
  }
  expanded += rest;
  constexpr std::string_view kScheme = "s3://";
  if (expanded.starts_with(kScheme)) return expanded;
  std::string joined = root / expanded;
  const size_t key = joined.find('/', kScheme.size());
  if (!joined.starts_with(kScheme) || key == std::string::npos) return joined;
  // A bucket does not resolve "." and "..".
  return joined.substr(0, key) +
         std::filesystem::path(joined.substr(key)).lexically_normal().string();
}

}  // namespace accrual

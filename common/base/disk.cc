#include "common/base/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <tuple>

#include "common/base/status.h"

namespace accrual {
namespace {

class LocalDisk : public Disk {
 public:
  explicit LocalDisk(std::shared_ptr<const std::filesystem::path> folder)
      : folder_(std::move(folder)) {}

  std::string PathOf(std::string_view name) const override {
    return name.empty() ? root_ : root_ / name;
  }

  bool Has(std::string_view name) const override {
    return access((root_ / name).c_str(), F_OK) == 0;
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(root_ / folder, error), end;
         !error && entry != end; entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (!error || error == std::errc::no_such_file_or_directory) return names;
    return BadInput(PathOf(folder), ": cannot list it: ", error.message());
  }

  absl::StatusOr<Bytes> Read(std::string_view name) const override { return MapFile(root_ / name); }

  absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) override {
    RETURN_IF_ERROR(MakeFolders(name));
    return WriteFile(root_ / name, parts);
  }

  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override {
    const std::filesystem::path path = root_ / name;
    if (offset == 0) RETURN_IF_ERROR(MakeFolders(name));
    const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!file.valid()) return FileError(path, "write it");
    // Never extends the file: one that was removed and recreated would be padded with zeros.
    const off_t kept = std::min(static_cast<off_t>(offset), lseek(file.get(), 0, SEEK_END));
    if (ftruncate(file.get(), kept) != 0) return FileError(path, "write it");
    absl::Status status = WriteAll(file, text, path);
    if (!status.ok()) std::ignore = ftruncate(file.get(), kept);
    return status;
  }

  absl::Status Sync(std::string_view name) override {
    const std::filesystem::path path = root_ / name;
    const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!file.valid() || fsync(file.get()) != 0) return FileError(path, "write it");
    return SyncFolder(path.parent_path());
  }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    if (rename((root_ / from).c_str(), (root_ / to).c_str()) == 0) return absl::OkStatus();
    return FileError(root_ / from, "rename it");
  }

  absl::Status Remove(std::string_view name) override {
    if (std::remove((root_ / name).c_str()) == 0 || errno == ENOENT) return absl::OkStatus();
    return FileError(root_ / name, "remove it");
  }

 private:
  // A failure to make one shows when the file is opened.
  absl::Status MakeFolders(std::string_view name) const {
    mkdir(root_.c_str(), 0777);
    std::filesystem::path parent = root_;
    for (const std::filesystem::path& part : std::filesystem::path(name).parent_path()) {
      if (mkdir((parent / part).c_str(), 0777) == 0) RETURN_IF_ERROR(SyncFolder(parent));
      parent /= part;
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<const std::filesystem::path> folder_;
  const std::filesystem::path& root_ = *folder_;
};

}  // namespace

std::unique_ptr<Disk> OpenDisk(std::filesystem::path folder) {
  return OpenDisk(std::make_shared<const std::filesystem::path>(std::move(folder)));
}

std::unique_ptr<Disk> OpenDisk(std::shared_ptr<const std::filesystem::path> folder) {
  return std::make_unique<LocalDisk>(std::move(folder));
}

}  // namespace accrual

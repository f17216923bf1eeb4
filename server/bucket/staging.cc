#include "server/bucket/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <vector>

#include "common/base/host.h"
#include "common/base/status.h"
#include "common/store/variable.h"

namespace accrual {
namespace {

using Path = std::filesystem::path;

absl::Status NoRoom(const Path& path, std::string_view action) {
  return absl::UnavailableError(absl::StrCat(FileError(path, action).message(),
                                             "; make room, or name another folder in --staging"));
}

bool IsUsable(const Path& folder) {
  std::error_code ignored;
  std::filesystem::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), 0700);
  // Among the temporary files, another user may have taken the name.
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         access(folder.c_str(), W_OK) == 0;
}

// /var/tmp comes before /tmp, which is often in memory.
Path DefaultRoot() {
  const std::string among_others = absl::StrCat("accrual-staging-", geteuid());
  for (const Path& folder :
       {Path(Variable("XDG_CACHE_HOME")) / "accrual/staging",
        Path(Variable("HOME")) / ".cache/accrual/staging", Path(Variable("TMPDIR")) / among_others,
        Path("/var/tmp") / among_others, Path("/tmp") / among_others}) {
    if (folder.is_absolute() && IsUsable(folder)) return folder;
  }
  return {};
}

FileDescriptor OpenDirectory(const Path& path) {
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

void RemoveAbandoned(const Path& root, std::string_view prefix) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(root, error), end; !error && entry != end;
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(prefix)) continue;
    const FileDescriptor folder = OpenDirectory(entry->path());
    std::error_code ignored;
    if (flock(folder.get(), LOCK_EX | LOCK_NB) == 0)
      std::filesystem::remove_all(entry->path(), ignored);
  }
}

}  // namespace

StagedFile::~StagedFile() {
  if (!borrowed_) unlink(path_.c_str());
}

absl::Status StagedFile::WriteAt(size_t offset, std::string_view bytes) const {
  const FileDescriptor file(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (file.valid() && lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) >= 0 &&
      WriteAll(file, bytes, path_).ok()) {
    return absl::OkStatus();
  }
  return NoRoom(path_, "write it");
}

absl::Status StagedFile::Sync() const {
  const FileDescriptor file(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  return file.valid() && fdatasync(file.get()) == 0 ? absl::OkStatus() : NoRoom(path_, "write it");
}

absl::StatusOr<Bytes> StagedFile::Map(size_t size) const {
  ASSIGN_OR_RETURN(Bytes bytes, MapFile(path_));
  if (bytes.view.size() < size) return absl::DataLossError(path_.string() + " is cut short");
  bytes.view = bytes.view.substr(0, size);
  return bytes;
}

Staging::~Staging() {
  std::error_code ignored;
  if (!own_.empty()) std::filesystem::remove_all(own_, ignored);
}

absl::StatusOr<Path> Staging::Root() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(Open());
  return root_;
}

absl::StatusOr<std::shared_ptr<StagedFile>> Staging::NewFile() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(Open());
  const Path path = own_ / absl::StrCat(++files_);
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return NoRoom(path, "create it");
  return std::make_shared<StagedFile>(path);
}

absl::Status Staging::Open() {
  if (!own_.empty()) return absl::OkStatus();
  if (root_.empty()) root_ = DefaultRoot();
  if (root_.empty())
    return BadInput("found no folder for the files of a bucket; name one in --staging");
  std::error_code ignored;
  root_ = std::filesystem::absolute(root_, ignored);
  std::filesystem::create_directories(root_, ignored);
  // Hosts that share the root may not see each other's locks.
  const std::string prefix = absl::StrCat("accrual-process@", HostName(), "@");
  RemoveAbandoned(root_, prefix);
  while (own_.empty()) {
    std::string path = root_ / (prefix + "XXXXXX");
    if (mkdtemp(path.data()) == nullptr)
      return BadInput(FileError(root_, "write there").message(),
                      "; name another folder in --staging");
    in_use_ = OpenDirectory(path);
    flock(in_use_.get(), LOCK_EX);
    // Before the lock, another process may have taken it for abandoned.
    if (access(path.c_str(), F_OK) == 0) own_ = path;
  }
  return absl::OkStatus();
}

}  // namespace accrual

#include "common/base/disk.h"

#include <absl/cleanup/cleanup.h>
#include <absl/functional/function_ref.h>
#include <absl/random/random.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <future>
#include <mutex>
#include <tuple>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr size_t kMaxSmallFileBytes = size_t{1} << 16;

std::string TermsOf(int shard) { return absl::StrCat(kTermsFolder, "/", shard); }

// Once it has begun a term, every path that it changes leads into an empty folder of its own and
// out again. The next term's holder removes that folder, and the kernel then refuses those paths.
// A check before each change would not do, since a process can be frozen between the two.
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
    return Change([&](const Path& root) {
      RETURN_IF_ERROR(MakeFolders(root, name));
      // The holder of an earlier term may still have it open.
      if (root != root_) unlink(absl::StrCat((root / name).string(), kPartialSuffix).c_str());
      return WriteFile(root / name, parts);
    });
  }

  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override {
    return Change([&](const Path& root) {
      const Path path = root / name;
      if (offset == 0) RETURN_IF_ERROR(MakeFolders(root, name));
      const FileDescriptor file(
          open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
      if (!file.valid()) return FileError(path, "write it");
      // Never extends the file: one that was removed and recreated would be padded with zeros.
      const off_t kept = std::min(static_cast<off_t>(offset), lseek(file.get(), 0, SEEK_END));
      if (ftruncate(file.get(), kept) != 0) return FileError(path, "write it");
      absl::Status status = WriteAll(file, text, path);
      if (!status.ok()) std::ignore = ftruncate(file.get(), kept);
      return status;
    });
  }

  absl::Status Sync(std::string_view name) override {
    const Path path = root_ / name;
    const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!file.valid() || fsync(file.get()) != 0) return FileError(path, "write it");
    return SyncFolder(path.parent_path());
  }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    return Change([&](const Path& root) {
      if (rename((root / from).c_str(), (root / to).c_str()) == 0) return absl::OkStatus();
      return FileError(root / from, "rename it");
    });
  }

  absl::Status Remove(std::string_view name) override {
    return Change([&](const Path& root) {
      if (std::remove((root / name).c_str()) == 0 || (errno == ENOENT && !Has(name)))
        return absl::OkStatus();
      return FileError(root / name, "remove it");
    });
  }

  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override {
    const std::string name = TermFile(shard, term);
    RETURN_IF_ERROR(MakeFolders(root_, name));
    const std::string own = absl::StrCat(TermsOf(shard), "/writer.", term, ".", id_);
    const bool first = detour().empty();
    // Before the term exists, so that the next holder finds it.
    if (first && mkdir((root_ / own).c_str(), 0777) != 0 && errno != EEXIST)
      return FileError(root_ / own, "create it");
    absl::Status status = Create(name, text);
    if (status.ok() && Has(TermFile(shard, term + 1))) status = absl::AlreadyExistsError(name);
    if (!status.ok()) {
      if (first) rmdir((root_ / own).c_str());
      return status;
    }
    if (first) {
      const std::lock_guard lock(mutex_);
      detour_ = own + "/../../../";
    }
    return LockOutEarlier(shard, term);
  }

  absl::Status Put(std::string_view name, std::string_view text) override {
    const Path path = root_ / name;
    const std::string partial = absl::StrCat(path.string(), kPartialSuffix);
    const FileDescriptor file(
        open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!file.valid()) return FileError(path, "create it");
    RETURN_IF_ERROR(WriteAll(file, text, path));
    return rename(partial.c_str(), path.c_str()) == 0 ? absl::OkStatus()
                                                      : FileError(path, "replace it");
  }

  absl::StatusOr<std::string> Get(std::string_view name) const override {
    const Path path = root_ / name;
    // Opening the folder makes an NFS client check the entries that it has cached.
    const FileDescriptor folder(open(path.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
    if (access(path.c_str(), F_OK) != 0 && errno == ENOENT)
      return absl::NotFoundError(PathOf(name) + ": is missing");
    absl::StatusOr<std::string> text = ReadFile(path, kMaxSmallFileBytes);
    if (text.ok()) return text;
    return absl::UnavailableError(text.status().message());  // As when NFS has replaced it.
  }

 private:
  using Path = std::filesystem::path;

  // A failure to make one shows when the file is opened.
  static absl::Status MakeFolders(Path parent, std::string_view name) {
    mkdir(parent.c_str(), 0777);
    for (const Path& part : Path(name).parent_path()) {
      if (mkdir((parent / part).c_str(), 0777) == 0) RETURN_IF_ERROR(SyncFolder(parent));
      parent /= part;
    }
    return absl::OkStatus();
  }

  std::string detour() const {
    const std::lock_guard lock(mutex_);
    return detour_;
  }

  absl::Status Change(absl::FunctionRef<absl::Status(const Path& root)> change) const {
    const std::string way = detour();
    if (way.empty()) return change(root_);
    absl::Status status = change(root_ / way);
    if (status.ok()) return status;
    if (!Has(way)) return LockedOut(*this);
    return {status.code(), absl::StrReplaceAll(status.message(), {{way, ""}})};
  }

  absl::Status Create(const std::string& name, std::string_view text) const {
    const Path draft = root_ / absl::StrCat(name, ".", id_, kPartialSuffix);
    const absl::Cleanup remove_draft = [&] { unlink(draft.c_str()); };
    const FileDescriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!file.valid()) return FileError(root_ / name, "create it");
    RETURN_IF_ERROR(WriteAll(file, text, root_ / name));
    if (fsync(file.get()) != 0) return FileError(root_ / name, "write it");
    if (link(draft.c_str(), (root_ / name).c_str()) == 0) return SyncFolder(draft.parent_path());
    if (errno != EEXIST) return FileError(root_ / name, "create it");
    // NFS also says so when it repeats a request that had succeeded.
    ASSIGN_OR_RETURN(const std::string found, Get(name));
    return found == text ? absl::OkStatus() : absl::AlreadyExistsError(PathOf(name));
  }

  absl::Status LockOutEarlier(int shard, int64_t term) const {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, List(TermsOf(shard)));
    for (const std::string& name : names) {
      const std::vector<std::string_view> words = absl::StrSplit(name, '.');
      int64_t begun = 0;
      if (words.size() != 3 || words[0] != "writer" || words[2] == id_ ||
          !absl::SimpleAtoi(words[1], &begun) || begun >= term) {
        continue;
      }
      const Path path = root_ / TermsOf(shard) / name;
      if (rmdir(path.c_str()) != 0 && errno != ENOENT) return FileError(path, "remove it");
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<const std::filesystem::path> folder_;
  const std::filesystem::path& root_ = *folder_;
  const std::string id_ = absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(absl::BitGen())));
  mutable std::mutex mutex_;
  std::string detour_;  // Guarded by mutex_. It leads from the root back to the root.
};

}  // namespace

std::string TermFile(int shard, int64_t term) {
  return absl::StrCat(TermsOf(shard), "/term.", term);
}

absl::Status AwaitStored(Disk& disk) {
  const auto stored = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> answer = stored->get_future();
  disk.WhenStored([stored](absl::Status status) { stored->set_value(std::move(status)); });
  return answer.get();
}

absl::Status LockedOut(const Disk& disk) {
  return absl::UnavailableError(disk.PathOf("") + ": another server has taken this shard over");
}

std::unique_ptr<Disk> OpenDisk(std::filesystem::path folder) {
  return OpenDisk(std::make_shared<const std::filesystem::path>(std::move(folder)));
}

std::unique_ptr<Disk> OpenDisk(std::shared_ptr<const std::filesystem::path> folder) {
  return std::make_unique<LocalDisk>(std::move(folder));
}

}  // namespace accrual

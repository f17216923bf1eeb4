#include "common/store/object_cache.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <thread>

#include "common/base/size.h"
#include "common/base/status.h"
#include "common/store/variable.h"

namespace accrual {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMostDefaultBytes = uint64_t{32} << 30;
constexpr std::string_view kExtension = ".object";
constexpr std::string_view kLedger = "ledger";
// A lock has no wait that ends.
constexpr std::chrono::milliseconds kPoll(5);
constexpr int kTries = 3;

absl::Status Unusable(const fs::path& path, std::string_view action) {
  return BadInput(FileError(path, action).message(),
                  "; set ACCRUAL_OBJECT_CACHE to a folder of your own, on a local disk");
}

FileDescriptor OpenEntry(const fs::path& path, struct stat& status) {
  FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file.valid() && fstat(file.get(), &status) == 0 ? std::move(file) : FileDescriptor();
}

// Once the folder is deleted, another user may make it.
bool IsWhole(const struct stat& status, uint64_t size, const ObjectCache::Options& options) {
  return (status.st_mode & S_IWUSR) == 0 && std::cmp_equal(status.st_size, size) &&
         (!options.must_be_own || status.st_uid == geteuid());
}

// If not, the caller holds it alone until it closes the file.
bool IsHeld(const FileDescriptor& file) { return flock(file.get(), LOCK_EX | LOCK_NB) != 0; }

// The mapping keeps the lock. Should the entry be evicted just now, the mapping stays valid.
absl::StatusOr<std::optional<Bytes>> Use(const FileDescriptor& file, const fs::path& path) {
  flock(file.get(), LOCK_SH | LOCK_NB);
  // The kernel's own time for files lags behind the clock, by more than a start takes.
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  ASSIGN_OR_RETURN(Bytes bytes, MapFile(file, path));
  return bytes;
}

void Remove(const fs::path& path, const struct stat& status, uint64_t& used) {
  if (unlink(path.c_str()) == 0) used -= std::min<uint64_t>(used, status.st_size);
}

absl::StatusOr<FileDescriptor> OpenLedger(const ObjectCache::Options& options) {
  const fs::path& folder = options.folder;
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) return Unusable(folder, "create it");
  if (options.must_be_own) {
    struct stat status{};
    if (lstat(folder.c_str(), &status) != 0) return Unusable(folder, "create it");
    if (status.st_uid != geteuid() || !S_ISDIR(status.st_mode)) {
      errno = EPERM;
      return Unusable(folder, "trust it");
    }
  }
  FileDescriptor ledger(open((folder / kLedger).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!ledger.valid()) return Unusable(folder, "write there");
  return ledger;
}

bool IsAt(const FileDescriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

absl::StatusOr<ObjectCache::Options> ObjectCache::Options::FromEnvironment() {
  Options options{Variable("ACCRUAL_OBJECT_CACHE")};
  if (const std::string size = Variable("ACCRUAL_OBJECT_CACHE_SIZE"); !size.empty()) {
    ASSIGN_OR_RETURN(options.most_bytes, ParseSize("ACCRUAL_OBJECT_CACHE_SIZE", size));
  }
  if (!options.folder.empty()) return options;
  options.folder = TemporaryFolder() / absl::StrCat("accrual-objects-", geteuid());
  options.must_be_own = true;
  RETURN_IF_ERROR(OpenLedger(options).status());
  return options;
}

fs::path TemporaryFolder() {
  const std::string chosen = Variable("TMPDIR");
  return chosen.empty() ? "/tmp" : chosen;
}

ObjectCache::ObjectCache(Options options)
    : options_(std::move(options)), made_(fs::file_time_type::clock::now()) {}

absl::StatusOr<std::optional<Bytes>> ObjectCache::Map(std::string_view id, uint64_t size,
                                                      Fill fill) {
  const XXH128_hash_t hash = XXH3_128bits(id.data(), id.size());
  const fs::path path =
      options_.folder / absl::StrCat(absl::Hex(hash.high64, absl::kZeroPad16),
                                     absl::Hex(hash.low64, absl::kZeroPad16), kExtension);
  for (int failures = 0;; std::this_thread::sleep_for(kPoll)) {
    struct stat status{};
    if (const FileDescriptor file = OpenEntry(path, status);
        file.valid() && IsWhole(status, size, options_))
      return Use(file, path);
    const absl::StatusOr<Admission> admission = Admit(path, size);
    // The folder may have been deleted just now.
    if (!admission.ok() && ++failures < kTries) continue;
    RETURN_IF_ERROR(admission.status());
    if (admission->is_taken) continue;
    const FileDescriptor& file = admission->file;
    if (!file.valid()) return std::nullopt;
    RETURN_IF_ERROR(fill(file, path));
    // Synced first, so that no power loss leaves a whole entry with other bytes.
    if (fdatasync(file.get()) != 0 || fchmod(file.get(), 0400) != 0)
      return Unusable(path, "write it");
    return Use(file, path);
  }
}

absl::StatusOr<ObjectCache::Admission> ObjectCache::Admit(const fs::path& path, uint64_t size) {
  const std::lock_guard lock(mutex_);
  // The user may delete the folder at any time.
  if (!IsAt(ledger_, options_.folder / kLedger)) {
    ASSIGN_OR_RETURN(ledger_, OpenLedger(options_));
    limit_.reset();
  }
  const auto deadline = std::chrono::steady_clock::now() + options_.silence;
  while (IsHeld(ledger_)) {
    if (errno != EWOULDBLOCK) return Unusable(options_.folder, "lock it");
    ledger_is_stuck_ = ledger_is_stuck_ || std::chrono::steady_clock::now() >= deadline;
    if (ledger_is_stuck_) return Admission();
    std::this_thread::sleep_for(kPoll);
  }
  ledger_is_stuck_ = false;
  uint64_t used = 0;
  if (pread(ledger_.get(), &used, sizeof(used), 0) != sizeof(used)) used = 0;
  // If the sum is not written, it is wrong only until the next process surveys the folder.
  const absl::Cleanup unlock = [&] {
    std::ignore = pwrite(ledger_.get(), &used, sizeof(used), 0);
    flock(ledger_.get(), LOCK_UN);
  };
  if (!limit_) RETURN_IF_ERROR(Survey(used));

  struct stat status{};
  if (const FileDescriptor other = OpenEntry(path, status); other.valid()) {
    const bool moves = std::time(nullptr) - status.st_mtime < options_.silence.count();
    if (IsWhole(status, size, options_) || (moves && IsHeld(other)))
      return Admission{FileDescriptor(), true};
    Remove(path, status, used);
  }
  if (!MakeRoom(size, used)) return Admission();
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid() || flock(file.get(), LOCK_SH | LOCK_NB) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    return Unusable(path, "create it");
  }
  used += size;
  return Admission{std::move(file)};
}

absl::Status ObjectCache::Survey(uint64_t& used) {
  victims_.clear();
  uint64_t sum = 0;
  std::error_code error;
  for (fs::directory_iterator entry(options_.folder, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code gone;
    const uint64_t size = entry->file_size(gone);
    if (gone || entry->path().extension() != kExtension) continue;
    sum += size;
    victims_.push_back({entry->last_write_time(gone), entry->path().filename()});
  }
  const uint64_t room = sum + (error ? 0 : fs::space(options_.folder, error).available);
  if (error) {
    errno = error.value();
    return Unusable(options_.folder, "list it");
  }
  std::ranges::sort(victims_, std::greater(), &Victim::used);
  used = sum;
  limit_ = std::min(room, options_.most_bytes.value_or(std::min(room / 2, kMostDefaultBytes)));
  return absl::OkStatus();
}

bool ObjectCache::MakeRoom(uint64_t size, uint64_t& used) {
  const uint64_t limit = limit_.value_or(0);
  if (size > limit) return false;
  for (; used + size > limit && !victims_.empty(); victims_.pop_back()) {
    const fs::path path = options_.folder / victims_.back().name;
    struct stat status{};
    const FileDescriptor file = OpenEntry(path, status);
    std::error_code ignored;
    if (file.valid() && fs::last_write_time(path, ignored) < made_ && !IsHeld(file))
      Remove(path, status, used);
  }
  return used + size <= limit;
}

}  // namespace accrual

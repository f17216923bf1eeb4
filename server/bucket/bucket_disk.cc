#include "server/bucket/bucket_disk.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/bucket/kept_folder.h"
#include "server/bucket/run_names.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;
using Kind = Change::Kind;

constexpr std::chrono::seconds kLeastLogInterval(5);
// A log is sent whole, so a long one is sent less often.
constexpr size_t kLogBytesPerSecond = size_t{256} << 10;

std::chrono::milliseconds PatienceOf(const BucketOptions& options) {
  return duration_cast<std::chrono::milliseconds>(
      std::chrono::duration<double>(options.timeout_seconds));
}

bool IsAtTop(std::string_view name) { return name.find('/') == std::string_view::npos; }

absl::Status Drain(UploadQueue& queue) {
  const auto stored = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> answer = stored->get_future();
  queue.Notify([stored](absl::Status status) { stored->set_value(std::move(status)); });
  return answer.get();
}

}  // namespace

BucketDisk::BucketDisk(std::string url, absl::StatusOr<RemoteFolder::Stores> stores,
                       std::string prefix, const BucketOptions& options,
                       std::vector<std::string> starts)
    : url_(std::move(url)),
      starts_(std::move(starts)),
      staging_(options.staging),
      remote_(stores.value_or(RemoteFolder::Stores()), std::move(prefix), PatienceOf(options)),
      failure_(std::move(stores).status()),
      queue_(remote_, {PatienceOf(options), LockedOut(*this), [this] { OnTick(); }}) {}

std::string BucketDisk::PathOf(std::string_view name) const {
  return name.empty() ? url_ : absl::StrCat(url_, "/", name);
}

absl::Status BucketDisk::Missing(std::string_view name) const {
  return BadInput(PathOf(name), ": there is no such object; check the path");
}

absl::Status BucketDisk::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

absl::Status BucketDisk::Fail(const absl::Status& reason) const {
  const std::lock_guard lock(mutex_);
  // Callers take other codes for damage, or for a file that is not there.
  failure_.Update(absl::IsInvalidArgument(reason) ? reason
                                                  : absl::UnavailableError(reason.message()));
  return failure_;
}

absl::StatusOr<BucketDisk::Lock> BucketDisk::View() const {
  Lock lock(mutex_);
  while (failure_.ok() && !listed_) {
    lock.unlock();
    const std::lock_guard listing(listing_mutex_);
    lock.lock();
    if (listed_) break;
    lock.unlock();
    RETURN_IF_ERROR(Relist());
    lock.lock();
  }
  RETURN_IF_ERROR(failure_);
  return lock;
}

absl::StatusOr<BucketDisk::Lock> BucketDisk::ViewToChange() const {
  RETURN_IF_ERROR(queue_.end());
  return View();
}

absl::Status BucketDisk::Refresh() const {
  const std::lock_guard listing(listing_mutex_);
  return Relist();
}

absl::Status BucketDisk::Relist() const {
  Lock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  changed_.emplace();
  lock.unlock();
  if (const absl::Status drained = Drain(queue_); !drained.ok()) return Fail(drained);
  absl::StatusOr<RemoteFolder::Objects> objects = remote_.List(starts_);
  if (!objects.ok()) return Fail(objects.status());
  lock.lock();
  const std::set<std::string> changed =
      std::exchange(changed_, {}).value_or(std::set<std::string>());
  std::erase_if(files_, [&](const auto& entry) {
    return !entry.second.grows && !changed.contains(entry.first);
  });
  for (auto& [name, object] : *objects) {
    if (!changed.contains(name)) files_.try_emplace(name, File{.listed = std::move(object)});
  }
  listed_ = true;
  return absl::OkStatus();
}

std::vector<std::string> BucketDisk::NamesUnder(std::string_view folder) const {
  const std::string start = folder.empty() ? "" : absl::StrCat(folder, "/");
  std::vector<std::string> names;
  for (auto file = files_.lower_bound(start);
       file != files_.end() && file->first.starts_with(start); ++file) {
    names.push_back(file->first.substr(start.size()));
  }
  return names;
}

bool BucketDisk::Has(std::string_view name) const {
  const absl::StatusOr<Lock> lock = View();
  return lock.ok() && (files_.contains(name) || !NamesUnder(name).empty());
}

absl::StatusOr<std::vector<std::string>> BucketDisk::List(std::string_view folder) const {
  ASSIGN_OR_RETURN(const Lock lock, View());
  std::set<std::string> names;
  for (const std::string& name : NamesUnder(folder)) names.insert(name.substr(0, name.find('/')));
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<Bytes> BucketDisk::Read(std::string_view name) const {
  return Fetch(name, /*only_head=*/false);
}

absl::StatusOr<Bytes> BucketDisk::ReadHead(std::string_view name) const {
  return Fetch(name, /*only_head=*/true);
}

bool BucketDisk::HasHeadAtHand(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto file = files_.find(name);
  return listed_ && file != files_.end() && file->second.head;
}

absl::StatusOr<Bytes> BucketDisk::Fetch(std::string_view name, bool only_head) const {
  ASSIGN_OR_RETURN(Lock lock, View());
  auto found = files_.find(name);
  if (found == files_.end()) return Missing(name);
  const File file = found->second;
  const std::shared_ptr<StagedFile> staged = file.staged.lock();
  lock.unlock();
  if (only_head && file.head) return *file.head;
  if (file.downloaded) return *file.downloaded;
  if (!staged && queue_.Pending(name)) {
    if (const absl::Status drained = Drain(queue_); !drained.ok()) return Fail(drained);
  }
  absl::StatusOr<Bytes> bytes = staged      ? staged->Map(file.size)
                                : only_head ? remote_.ReadHead(name, file.listed)
                                            : remote_.Read(name, file.listed, staging_);
  if (!bytes.ok() && !absl::IsNotFound(bytes.status())) return Fail(bytes.status());
  lock.lock();
  found = files_.find(name);
  // Otherwise this disk has changed it, and the bytes may be from before that.
  if (file.listed && found != files_.end() && found->second.listed) {
    if (!bytes.ok()) {
      files_.erase(found);
    } else if (only_head) {
      found->second.head = *bytes;
    } else if (IsAtTop(name)) {
      found->second.downloaded = *bytes;
    }
  }
  if (!bytes.ok()) return Missing(name);
  return bytes;
}

void BucketDisk::Set(const std::string& name, File file) {
  if (changed_) changed_->insert(name);
  files_.insert_or_assign(name, std::move(file));
}

void BucketDisk::Erase(const std::string& name) {
  if (files_.erase(name) == 0) return;
  if (changed_) changed_->insert(name);
  queue_.Add(Change{Kind::kRemove, name});
}

absl::Status BucketDisk::Write(std::string_view name, const std::vector<std::string_view>& parts) {
  RETURN_IF_ERROR(ViewToChange().status());
  ASSIGN_OR_RETURN(const std::shared_ptr<StagedFile> staged, staging_.NewFile());
  File file{.staged = staged, .held = IsAtTop(name) ? staged : nullptr};
  for (const std::string_view part : parts) {
    RETURN_IF_ERROR(staged->WriteAt(file.size, part));
    file.size += part.size();
  }
  const std::optional<CheckpointName> checkpoint = CheckpointOf(name);
  if (checkpoint) {
    ASSIGN_OR_RETURN(const Bytes bytes, staged->Map(file.size));
    file.head = Bytes::Of(std::string(bytes.view.substr(0, HeadBytes(bytes.view))));
  }
  ASSIGN_OR_RETURN(const Lock lock, ViewToChange());
  Change change{Kind::kWrite, std::string(name), staged, file.size};
  change.creates = !files_.contains(name);
  Set(change.name, std::move(file));
  QueueLogs(/*only_due=*/false);
  if (checkpoint) QueueRows(*checkpoint);
  queue_.Add(std::move(change));
  return absl::OkStatus();
}

void BucketDisk::QueueRows(const CheckpointName& checkpoint) {
  bool has_rows = false;
  for (auto& [name, file] : files_) {
    has_rows |= IsRowFile(name);
    if (!file.grows || !file.synced || !IsRowFile(name)) continue;
    queue_.Add(Change{Kind::kWrite, name, file.held, file.size});
    Set(name, {.staged = file.staged, .size = file.size});
  }
  // The pruning that follows must know which rows the other checkpoints name, and may not wait.
  for (const auto& [name, file] : files_) {
    const std::optional<CheckpointName> other = CheckpointOf(name);
    if (!has_rows || file.head || !other ||
        (other->shard != checkpoint.shard && other->shards == checkpoint.shards)) {
      continue;
    }
    queue_.Add(UploadQueue::Task([this, name, listed = file.listed] {
      const absl::StatusOr<Bytes> head = remote_.ReadHead(name, listed);
      const std::lock_guard lock(mutex_);
      if (const auto found = files_.find(name); head.ok() && found != files_.end())
        found->second.head = found->second.head.value_or(*head);
      return absl::IsNotFound(head.status()) ? absl::OkStatus() : head.status();
    }));
  }
}

void BucketDisk::QueueLogs(bool only_due) const {
  const Time now = steady_clock::now();
  for (auto& [name, file] : files_) {
    if (!file.unqueued || IsRowFile(name)) continue;
    const std::chrono::seconds interval(file.size / kLogBytesPerSecond);
    if (only_due && now < file.queued_at + std::max(interval, kLeastLogInterval)) continue;
    queue_.Extend({Kind::kWrite, name, file.held, file.size});
    file.unqueued = false;
    file.queued_at = now;
  }
}

void BucketDisk::OnTick() {
  const std::lock_guard lock(mutex_);
  QueueLogs(/*only_due=*/true);
}

absl::Status BucketDisk::WriteEnd(std::string_view name, size_t offset, std::string_view text) {
  ASSIGN_OR_RETURN(Lock lock, ViewToChange());
  const auto found = files_.find(name);
  const bool exists = found != files_.end();
  std::shared_ptr<StagedFile> staged =
      exists && found->second.size == offset ? found->second.held : nullptr;
  lock.unlock();
  // An upload may be reading the bytes that are to go, so the others move to a new file.
  if (!staged) {
    ASSIGN_OR_RETURN(const Bytes before, exists&& offset > 0 ? Read(name) : Bytes{});
    ASSIGN_OR_RETURN(staged, staging_.NewFile());
    offset = std::min(offset, before.view.size());
    RETURN_IF_ERROR(staged->WriteAt(0, before.view.substr(0, offset)));
  }
  absl::Status status = staged->WriteAt(offset, text);
  lock.lock();
  const auto present = files_.find(name);
  Set(std::string(name),
      {.staged = staged,
       .held = staged,
       .size = offset + (status.ok() ? text.size() : 0),
       .grows = true,
       .unqueued = true,
       .queued_at = present != files_.end() ? present->second.queued_at : Time()});
  return status;
}

absl::Status BucketDisk::Sync(std::string_view name) {
  ASSIGN_OR_RETURN(Lock lock, ViewToChange());
  const auto found = files_.find(name);
  if (found == files_.end()) return Missing(name);
  found->second.synced = true;
  const std::shared_ptr<StagedFile> staged = found->second.held;
  lock.unlock();
  // Pages that have yet to reach the disk count against a container's memory.
  return staged ? staged->Sync() : absl::OkStatus();
}

void BucketDisk::CopyFile(const std::string& from, const std::string& to) {
  const File& source = files_.at(from);
  const std::shared_ptr<StagedFile> staged = source.staged.lock();
  // The source's own upload is then dropped, if it can be.
  const bool send = staged && (source.unqueued || queue_.Pending(from) == Kind::kWrite);
  Change change = send ? Change{Kind::kWrite, to, staged, source.size}
                       : Change{.kind = Kind::kCopy, .name = to, .from = from};
  change.creates = !files_.contains(to);
  queue_.Add(std::move(change));
  Set(to, {.staged = staged, .held = IsAtTop(to) ? staged : nullptr, .size = source.size});
}

absl::Status BucketDisk::Rename(std::string_view from, std::string_view to) {
  ASSIGN_OR_RETURN(const Lock lock, ViewToChange());
  if (files_.contains(from)) {
    CopyFile(std::string(from), std::string(to));
    Erase(std::string(from));
    return absl::OkStatus();
  }
  const auto top_first = [&](std::string_view folder) {
    std::vector<std::string> names = NamesUnder(folder);
    std::ranges::stable_partition(names, IsAtTop);
    return names;
  };
  const std::vector<std::string> names = top_first(from);
  if (names.empty()) return Missing(from);
  // The rest of a renaming that was broken off.
  for (const std::string& name : top_first(to)) Erase(absl::StrCat(to, "/", name));
  for (const std::string& name : std::views::reverse(names))
    CopyFile(absl::StrCat(from, "/", name), absl::StrCat(to, "/", name));
  for (const std::string& name : names) Erase(absl::StrCat(from, "/", name));
  return absl::OkStatus();
}

absl::Status BucketDisk::Remove(std::string_view name) {
  ASSIGN_OR_RETURN(const Lock lock, ViewToChange());
  Erase(std::string(name));
  return absl::OkStatus();
}

void BucketDisk::WhenStored(std::function<void(absl::Status)> then) {
  Lock lock(mutex_);
  const absl::Status failure = failure_;
  if (failure.ok()) QueueLogs(/*only_due=*/false);
  lock.unlock();
  failure.ok() ? queue_.Notify(std::move(then)) : then(failure);
}

absl::Status BucketDisk::BeginTerm(int shard, int64_t term, std::string_view text) {
  RETURN_IF_ERROR(failure());
  const bool first = !remote_.terms();
  RETURN_IF_ERROR(remote_.BeginTerm(shard, term, text));
  if (!first) return absl::OkStatus();
  // After any listing that began before the term did.
  const std::scoped_lock lock(listing_mutex_, mutex_);
  listed_ = false;
  return absl::OkStatus();
}

absl::Status BucketDisk::Put(std::string_view name, std::string_view text) {
  RETURN_IF_ERROR(failure());
  return remote_.Put(name, text);
}

absl::StatusOr<std::string> BucketDisk::Get(std::string_view name) const {
  RETURN_IF_ERROR(failure());
  return remote_.Get(name);
}

bool BucketDisk::IsUploading(std::string_view name) const {
  return queue_.Pending(name) == Kind::kWrite;
}

absl::StatusOr<std::filesystem::path> BucketDisk::KeptPath() {
  ASSIGN_OR_RETURN(const std::filesystem::path root, staging_.Root());
  return KeptFolder(root, url_);
}

absl::StatusOr<std::filesystem::path> BucketDisk::KeepLocally() {
  RETURN_IF_ERROR(queue_.end());
  ASSIGN_OR_RETURN(std::filesystem::path folder, KeptPath());
  const RemoteFolder::Terms terms = remote_.terms().value_or(RemoteFolder::Terms());
  Lock lock(mutex_);
  QueueLogs(/*only_due=*/false);
  lock.unlock();
  const KeptChanges kept{terms.last, terms.last_text, terms.last, queue_.Stop()};
  lock.lock();
  std::vector<Change> at_hand;
  for (const auto& [name, file] : files_) {
    if (const std::shared_ptr<StagedFile> staged = file.staged.lock())
      at_hand.push_back({Kind::kWrite, name, staged, file.size});
  }
  RETURN_IF_ERROR(Keep(folder, kept, at_hand));
  return folder;
}

absl::Status BucketDisk::UploadKept() {
  RETURN_IF_ERROR(failure());
  ASSIGN_OR_RETURN(const std::filesystem::path folder, KeptPath());
  ASSIGN_OR_RETURN(std::optional<KeptChanges> kept, ReadKept(folder));
  if (!kept) return absl::OkStatus();
  const RemoteFolder::Terms terms = remote_.terms().value_or(RemoteFolder::Terms());
  std::optional<std::string> text;
  if (kept->term == terms.first - 1) {
    // First, so that this term does not count as another server's if the store fails now.
    kept->term = terms.last;
    RETURN_IF_ERROR(RewriteKept(folder, *kept));
    ASSIGN_OR_RETURN(text, remote_.TextOfTerm(terms.shard, kept->made_in));
  }
  if (text != kept->term_text) {
    spdlog::warn(
        "another server has run since the files in {} were kept, so they are not uploaded; "
        "remove them once you need them no more",
        Printable(folder.string()));
    return absl::OkStatus();
  }
  spdlog::info("uploading the files in {}", Printable(folder.string()));
  while (!kept->changes.empty()) {
    const Kind kind = kept->changes.front().kind;
    queue_.Add(kept->changes.front());
    RETURN_IF_ERROR(Drain(queue_));
    kept->changes.erase(kept->changes.begin());
    // A copy must not be made again once its source has changed.
    if (kind != Kind::kWrite) RETURN_IF_ERROR(RewriteKept(folder, *kept));
  }
  RETURN_IF_ERROR(RewriteKept(folder, *kept));
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  const std::lock_guard lock(mutex_);
  listed_ = false;
  return absl::OkStatus();
}

}  // namespace accrual

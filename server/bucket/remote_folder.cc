#include "server/bucket/remote_folder.h"

#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

#include "common/base/disk.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/store/patience.h"
#include "server/bucket/run_names.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;

// One stream to S3 moves far less than a host's link can.
constexpr int kStreams = 4;
constexpr size_t kUsualHeadBytes = size_t{64} << 10;
constexpr size_t kMostBytesInMemory = size_t{1} << 20;
// Stores fail single requests as a matter of course.
constexpr std::chrono::seconds kQuietTime(1);

int PartCount(uint64_t size) {
  return std::max(1, static_cast<int>((size + PartBytes(size) - 1) / PartBytes(size)));
}

// Visits each part's index, offset and size, several at a time, until one fails.
absl::Status ForEachPart(uint64_t size,
                         absl::FunctionRef<absl::Status(int, uint64_t, uint64_t)> visit) {
  const int parts = PartCount(size);
  std::atomic<int> next = 0;
  std::vector<absl::Status> results(std::min(parts, kStreams));
  const auto work = [&](absl::Status& result) {
    for (int index = next++; index < parts; index = next++) {
      const uint64_t offset = index * PartBytes(size);
      result = visit(index, offset, std::min(PartBytes(size), size - offset));
      if (!result.ok()) next = parts;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < results.size(); ++i) threads.emplace_back(work, std::ref(results[i]));
    work(results[0]);
  }
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

bool IsRemoved(std::string_view name, const ObjectInfo& object) {
  return object.size == 0 && !IsRowFile(name) && !name.starts_with(kTermsFolder);
}

}  // namespace

RemoteFolder::RemoteFolder(Stores stores, std::string prefix, std::chrono::milliseconds patience)
    : stores_(std::move(stores)), prefix_(std::move(prefix)), patience_(patience) {}

std::string RemoteFolder::KeyOf(std::string_view name) const { return absl::StrCat(prefix_, name); }

absl::Status RemoteFolder::Repeat(absl::FunctionRef<absl::Status()> request) {
  const steady_clock::time_point began = steady_clock::now();
  const auto keep_trying = [&](const absl::Status& failure) {
    if (stopped_ || given_up_) return false;
    if (steady_clock::now() > began + kQuietTime && !warned_.exchange(true))
      spdlog::warn("{}; trying again", Printable(failure.message()));
    return true;
  };
  absl::Status status = Retry({patience_, {}, keep_trying}, request);
  given_up_ = absl::IsUnavailable(status);
  if (!absl::IsUnavailable(status) && warned_.exchange(false)) spdlog::info("the store is back");
  return status;
}

template <typename Request>
auto RemoteFolder::Ask(Request request) -> decltype(request()) {
  decltype(request()) answer;
  RETURN_IF_ERROR(Repeat([&] { return (answer = request()).status(); }));
  return answer;
}

absl::StatusOr<RemoteFolder::Objects> RemoteFolder::List(const std::vector<std::string>& starts) {
  Objects objects;
  for (const std::string& start : starts) {
    ASSIGN_OR_RETURN(Listing listing, Ask([&] { return stores_.bulk->List(KeyOf(start), ""); }));
    for (ObjectInfo& object : listing.objects) {
      std::string name = object.key.substr(prefix_.size());
      if (!IsRemoved(name, object)) objects.emplace(std::move(name), std::move(object));
    }
  }
  return objects;
}

absl::StatusOr<ObjectInfo> RemoteFolder::Find(std::string_view name) {
  ASSIGN_OR_RETURN(ObjectInfo object, Ask([&] { return stores_.bulk->Head(KeyOf(name)); }));
  if (IsRemoved(name, object)) return absl::NotFoundError(object.key);
  return object;
}

absl::StatusOr<Bytes> RemoteFolder::ReadOneVersion(std::string_view name,
                                                   std::optional<ObjectInfo> known, Reading read) {
  constexpr int kTries = 20;
  for (int tries = 1;; ++tries, known.reset()) {
    if (!known) {
      ASSIGN_OR_RETURN(known, Find(name));
    }
    absl::StatusOr<Bytes> bytes = read(*known);
    if (!absl::IsFailedPrecondition(bytes.status()) || tries == kTries) return bytes;
  }
}

absl::StatusOr<Bytes> RemoteFolder::ReadStart(const ObjectInfo& object, size_t size) {
  const auto bytes = std::make_shared<std::string>(std::min<uint64_t>(size, object.size), '\0');
  RETURN_IF_ERROR(Repeat([&] { return stores_.bulk->GetRange(object, 0, *bytes); }));
  return Bytes{*bytes, bytes};
}

absl::StatusOr<Bytes> RemoteFolder::Read(std::string_view name, std::optional<ObjectInfo> known,
                                         Staging& staging) {
  return ReadOneVersion(
      name, std::move(known), [&](const ObjectInfo& object) -> absl::StatusOr<Bytes> {
        if (object.size <= kMostBytesInMemory) return ReadStart(object, object.size);
        ASSIGN_OR_RETURN(const std::shared_ptr<StagedFile> file, staging.NewFile());
        RETURN_IF_ERROR(ForEachPart(object.size, [&](int, uint64_t offset, uint64_t size) {
          std::string part(size, '\0');
          RETURN_IF_ERROR(Repeat([&] { return stores_.bulk->GetRange(object, offset, part); }));
          return file->WriteAt(offset, part);
        }));
        return file->Map(object.size);
      });
}

absl::StatusOr<Bytes> RemoteFolder::ReadHead(std::string_view name,
                                             std::optional<ObjectInfo> known) {
  return ReadOneVersion(name, std::move(known),
                        [&](const ObjectInfo& object) -> absl::StatusOr<Bytes> {
                          ASSIGN_OR_RETURN(Bytes start, ReadStart(object, kUsualHeadBytes));
                          const size_t needed = HeadBytes(start.view);
                          if (needed <= start.view.size() || needed > object.size) return start;
                          return ReadStart(object, needed);
                        });
}

absl::Status RemoteFolder::Make(const Change& change) {
  if (change.kind == Change::Kind::kRemove) return Delete(change.name);
  if (change.kind == Change::Kind::kCopy) return Copy(change.from, change.name);
  ASSIGN_OR_RETURN(const Bytes bytes, change.file->Map(change.size));
  return Write(change.name, bytes.view);
}

absl::Status RemoteFolder::Commit(std::string_view name, uint64_t size, PartSender send) {
  ASSIGN_OR_RETURN(const Upload upload,
                   Ask([&] { return stores_.bulk->CreateUpload(KeyOf(name)); }));
  std::vector<std::string> etags(PartCount(size));
  absl::Status status = ForEachPart(size, [&](int index, uint64_t offset, uint64_t bytes) {
    if (stopped_) return absl::CancelledError("the upload was broken off");
    ASSIGN_OR_RETURN(etags[index], Ask([&] { return send(upload, index + 1, offset, bytes); }));
    return absl::OkStatus();
  });
  if (status.ok()) status = CheckTerm();
  if (status.ok()) status = Repeat([&] { return stores_.bulk->CompleteUpload(upload, etags); });
  if (!status.ok() && !absl::IsUnavailable(status)) stores_.bulk->AbortUpload(upload).IgnoreError();
  return status;
}

absl::Status RemoteFolder::Write(std::string_view name, std::string_view bytes) {
  return Commit(name, bytes.size(),
                [&](const Upload& upload, int number, uint64_t offset, uint64_t size) {
                  return stores_.bulk->PutPart(upload, number, bytes.substr(offset, size));
                });
}

absl::Status RemoteFolder::Copy(std::string_view from, std::string_view to) {
  const absl::StatusOr<ObjectInfo> source = Find(from);
  if (absl::IsNotFound(source.status())) {
    RETURN_IF_ERROR(CheckTerm());
    spdlog::warn("{} has been removed, so there is no {}",
                 Printable(stores_.bulk->UrlOf(KeyOf(from))), Printable(to));
    return Delete(to);
  }
  RETURN_IF_ERROR(source.status());
  const auto copy = [&](const Upload& upload, int number, uint64_t offset,
                        uint64_t size) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(std::string etag,
                     stores_.bulk->CopyPart(upload, number, *source, offset, size));
    if (size == source->size) return etag;
    // Otherwise the parts may be of two versions.
    ASSIGN_OR_RETURN(const ObjectInfo now, stores_.bulk->Head(source->key));
    if (now.etag == source->etag) return etag;
    return absl::FailedPreconditionError(stores_.bulk->UrlOf(now.key) +
                                         ": has changed in the store");
  };
  return Commit(to, source->size, copy);
}

absl::Status RemoteFolder::DeleteAnyVersion(const std::string& key) {
  // Each attempt has its own check, since another holder may begin during an outage.
  return Repeat([&] {
    RETURN_IF_ERROR(CheckTerm());
    return stores_.bulk->Delete(key);
  });
}

absl::Status RemoteFolder::Delete(std::string_view name) {
  const std::string key = KeyOf(name);
  if (!terms() || IsUniqueName(name)) return DeleteAnyVersion(key);
  RETURN_IF_ERROR(Write(name, ""));
  const absl::StatusOr<ObjectInfo> empty = Ask([&] { return stores_.bulk->Head(key); });
  if (absl::IsNotFound(empty.status()) || (empty.ok() && empty->size > 0)) return absl::OkStatus();
  RETURN_IF_ERROR(empty.status());
  const absl::Status status = Repeat([&] { return stores_.bulk->DeleteVersion(*empty); });
  // Some stores refuse the condition.
  if (absl::IsInvalidArgument(status)) return DeleteAnyVersion(key);
  return absl::IsFailedPrecondition(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::optional<std::string>> RemoteFolder::TextOfTerm(int shard, int64_t term) {
  absl::StatusOr<std::string> text =
      Ask([&] { return stores_.bulk->Get(KeyOf(TermFile(shard, term))); });
  if (absl::IsNotFound(text.status())) return std::nullopt;
  RETURN_IF_ERROR(text.status());
  return std::optional(*std::move(text));
}

absl::Status RemoteFolder::CheckTerm() {
  const std::optional<Terms> held = terms();
  if (!held) return absl::OkStatus();
  for (int64_t next = held->last + 1;; ++next) {
    ASSIGN_OR_RETURN(const std::optional<std::string> text, TextOfTerm(held->shard, next));
    if (!text) return absl::OkStatus();
    const std::lock_guard lock(mutex_);
    const auto [begin, end] = claims_.equal_range(next);
    if (std::none_of(begin, end, [&](const auto& claim) { return claim.second == *text; }))
      return absl::AbortedError(KeyOf(TermFile(held->shard, next)));
  }
}

absl::Status RemoteFolder::BeginTerm(int shard, int64_t term, std::string_view text) {
  {
    const std::lock_guard lock(mutex_);
    if (terms_) claims_.emplace(term, text);
  }
  const std::string key = KeyOf(TermFile(shard, term));
  if (absl::Status put = stores_.brief->Put(key, text, IfExists::kFail); !put.ok()) {
    if (!absl::IsAlreadyExists(put)) return put;
    ASSIGN_OR_RETURN(const std::string found, stores_.brief->Get(key));
    if (found != text) return put;
  }
  absl::Status next = Get(TermFile(shard, term + 1)).status();
  if (next.ok()) return absl::AlreadyExistsError(stores_.brief->UrlOf(key));
  if (!absl::IsNotFound(next)) return next;
  if (!terms()) RETURN_IF_ERROR(AbortUploadsOf(shard));
  const std::lock_guard lock(mutex_);
  if (!terms_) terms_ = {shard, term, term, std::string(text)};
  // After a gap, CheckTerm must still find the term that another holder began.
  if (term == terms_->last + 1) terms_ = {shard, terms_->first, term, std::string(text)};
  return absl::OkStatus();
}

absl::Status RemoteFolder::AbortUploadsOf(int shard) {
  ASSIGN_OR_RETURN(const std::vector<Upload> uploads, stores_.brief->ListUploads(prefix_));
  for (const Upload& upload : uploads) {
    if (WriterOf(absl::StripPrefix(upload.key, prefix_)) == shard)
      RETURN_IF_ERROR(stores_.brief->AbortUpload(upload));
  }
  return absl::OkStatus();
}

absl::Status RemoteFolder::Put(std::string_view name, std::string_view text) {
  return stores_.brief->Put(KeyOf(name), text, IfExists::kReplace);
}

absl::StatusOr<std::string> RemoteFolder::Get(std::string_view name) {
  return stores_.brief->Get(KeyOf(name));
}

std::optional<RemoteFolder::Terms> RemoteFolder::terms() const {
  const std::lock_guard lock(mutex_);
  return terms_;
}

}  // namespace accrual

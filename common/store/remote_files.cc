#include "common/store/remote_files.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/thread_pool.h"
#include "common/store/object_url.h"

namespace accrual {
namespace {

// One connection to S3 is slower than most links, so a long read is several ranges at once.
constexpr size_t kRangeBytes = size_t{4} << 20;
constexpr size_t kRangesAtOnce = 8;
constexpr std::chrono::seconds kBetweenWarnings(30);

std::string WithoutSlash(std::string_view url) { return std::string(absl::StripSuffix(url, "/")); }

auto CountWhileAlive(std::atomic<int>& count) {
  ++count;
  return absl::Cleanup([&count] { --count; });
}

}  // namespace

absl::StatusOr<RemoteFiles::Place> RemoteFiles::Locate(const std::string& url) {
  ASSIGN_OR_RETURN(ObjectUrl parsed, ParseObjectUrl(url));
  const std::lock_guard lock(mutex_);
  std::unique_ptr<ObjectStore>& store = buckets_[parsed.bucket];
  if (store == nullptr) {
    Patience patience = options_.patience;
    patience.keep_trying = std::bind_front(&RemoteFiles::KeepTrying, this);
    ASSIGN_OR_RETURN(store, options_.open(parsed.bucket, patience));
  }
  return Place{store.get(), std::move(parsed.key)};
}

bool RemoteFiles::KeepTrying(const absl::Status& failure) {
  if (given_up_) return false;
  const auto now = std::chrono::steady_clock::now();
  const std::lock_guard lock(mutex_);
  if (now < next_warning_) return true;
  next_warning_ = now + kBetweenWarnings;
  spdlog::warn("{}; trying again, for up to {}", Printable(failure.message()),
               FormatDuration(std::chrono::duration<double>(options_.patience.total).count()));
  return true;
}

absl::StatusOr<bool> RemoteFiles::Exists(const std::string& url) {
  ASSIGN_OR_RETURN(const Place place, Locate(url));
  bool is_file = false;
  if (!place.key.empty() && !place.key.ends_with('/')) {
    const absl::StatusOr<ObjectInfo> object = Version(url);
    if (!absl::IsNotFound(object.status())) RETURN_IF_ERROR(object.status());
    is_file = object.ok();
    // Some programs mark a folder with an empty object of its name.
    if (is_file && object->size > 0) return true;
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Names(url));
  return is_file || !names.empty();
}

absl::StatusOr<std::vector<std::string>> RemoteFiles::Names(const std::string& folder,
                                                            std::string_view start) {
  const std::string url = WithoutSlash(folder);
  if (start.empty()) {
    const std::lock_guard lock(mutex_);
    const auto known = folders_.find(url);
    if (known != folders_.end() && !known->second.empty()) return known->second;
  }
  ASSIGN_OR_RETURN(const Place place, Locate(url + "/"));
  ASSIGN_OR_RETURN(const Listing listing, place.store->List(absl::StrCat(place.key, start), "/"));
  std::vector<std::string> names;
  const auto add = [&](std::string_view key) {
    names.push_back(WithoutSlash(absl::StripPrefix(key, place.key)));
    return absl::StrCat(url, "/", names.back());
  };
  const std::lock_guard lock(mutex_);
  for (const ObjectInfo& object : listing.objects) {
    files_.try_emplace(add(object.key), object.size, object.etag);
  }
  for (const std::string& prefix : listing.prefixes) folders_.try_emplace(add(prefix));
  // An object whose key ends in a slash only marks its folder.
  std::erase(names, "");
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  if (start.empty() && !names.empty()) folders_[url] = names;
  return names;
}

bool RemoteFiles::IsFolder(const std::string& url) {
  const std::lock_guard lock(mutex_);
  return folders_.contains(WithoutSlash(url));
}

absl::StatusOr<ObjectInfo> RemoteFiles::Version(const std::string& url) {
  ASSIGN_OR_RETURN(const Place place, Locate(url));
  if (place.key.empty() || place.key.ends_with('/'))
    return BadInput(url, ": is a folder; name a file");
  std::unique_lock lock(mutex_);
  auto seen = files_.find(url);
  if (seen == files_.end()) {
    lock.unlock();
    ASSIGN_OR_RETURN(const ObjectInfo object, place.store->Head(place.key));
    lock.lock();
    seen = files_.try_emplace(url, object.size, object.etag).first;
  }
  return ObjectInfo{place.key, seen->second.size, seen->second.etag};
}

absl::StatusOr<ObjectCache*> RemoteFiles::Cache() {
  const std::lock_guard lock(mutex_);
  if (cache_) return &*cache_;
  ASSIGN_OR_RETURN(ObjectCache::Options options,
                   options_.cache ? *options_.cache : ObjectCache::Options::FromEnvironment());
  return &cache_.emplace(std::move(options));
}

absl::StatusOr<std::optional<Bytes>> RemoteFiles::MapIfCached(const std::string& url) {
  const auto counted = CountWhileAlive(busy_);
  const absl::StatusOr<ObjectInfo> object = Version(url);
  if (absl::IsNotFound(object.status())) {
    if (IsFolder(url)) return BadInput(url, ": is a folder; name a file");
    return BadInput(url, ": does not exist; check the path");
  }
  RETURN_IF_ERROR(object.status());
  if (object->size == 0) return Bytes{};
  ASSIGN_OR_RETURN(ObjectCache* const cache, Cache());
  return cache->Map(absl::StrCat(object->etag, " ", object->size, " ", url), object->size,
                    [&](const FileDescriptor& file, const std::filesystem::path& path) {
                      return Download(url, file, path, "lower ACCRUAL_OBJECT_CACHE_SIZE");
                    });
}

absl::StatusOr<Bytes> RemoteFiles::Map(const std::string& url) {
  ASSIGN_OR_RETURN(const std::optional<Bytes> cached, MapIfCached(url));
  if (cached) return *cached;
  constexpr std::string_view kRemedy = "set TMPDIR to a folder with room for the file";
  const std::filesystem::path folder = TemporaryFolder();
  std::string path = folder / "accrual-XXXXXX";
  const FileDescriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) return BadInput(FileError(folder, "write there").message(), "; ", kRemedy);
  unlink(path.c_str());
  RETURN_IF_ERROR(Download(url, file, folder, kRemedy));
  return MapFile(file, folder);
}

absl::Status RemoteFiles::Download(const std::string& url, const FileDescriptor& file,
                                   const std::filesystem::path& path, std::string_view remedy) {
  ASSIGN_OR_RETURN(const ObjectInfo object, Version(url));
  std::string slab;
  for (uint64_t offset = 0; offset < object.size; offset += slab.size()) {
    slab.resize(std::min(object.size - offset, kRangesAtOnce * kRangeBytes));
    RETURN_IF_ERROR(Read(url, offset, slab));
    const absl::Status written = WriteAll(file, slab, path);
    if (!written.ok()) return BadInput(url, ": ", written.message(), "; ", remedy);
  }
  return absl::OkStatus();
}

absl::Status RemoteFiles::Read(const std::string& url, uint64_t offset, std::span<char> into) {
  const auto counted = CountWhileAlive(busy_);
  ASSIGN_OR_RETURN(const Place place, Locate(url));
  ASSIGN_OR_RETURN(const ObjectInfo object, Version(url));
  std::vector<absl::Status> results((into.size() + kRangeBytes - 1) / kRangeBytes);
  const size_t threads = std::clamp<size_t>(results.size(), 1, kRangesAtOnce);
  ThreadPool(static_cast<int>(threads)).Run(results.size(), [&](size_t i) {
    const std::span<char> rest = into.subspan(i * kRangeBytes);
    results[i] = place.store->GetRange(object, offset + i * kRangeBytes,
                                       rest.first(std::min(rest.size(), kRangeBytes)));
    // Or each other row of a minibatch would wait as long again.
    if (absl::IsUnavailable(results[i])) GiveUp();
  });
  for (const absl::Status& result : results) {
    if (absl::IsFailedPrecondition(result) || absl::IsNotFound(result)) {
      return BadInput(url, ": was changed or deleted while it was being read; put it back as it ",
                      "was, or start a new run");
    }
    RETURN_IF_ERROR(result);
  }
  return absl::OkStatus();
}

}  // namespace accrual

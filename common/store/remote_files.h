#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/files.h"
#include "common/store/bucket.h"
#include "common/store/object_cache.h"

namespace accrual {

// Reads objects as files, by their s3:// URLs, and prefixes that end in a slash as folders. It
// keeps to the version of each object that it saw first: a read gives those bytes, or bad input.
// Threads may share it.
class RemoteFiles {
 public:
  struct Options {
    Patience patience;
    std::function<decltype(OpenBucket)> open = OpenBucket;
    std::optional<ObjectCache::Options> cache = {};  // By default, the environment's.
  };

  // It loads, opens and sends nothing until it is first used.
  explicit RemoteFiles(Options options) : options_(std::move(options)) {}

  // As a file or as a folder.
  absl::StatusOr<bool> Exists(const std::string& url);
  // Those in a folder that start with `start`, sorted bytewise. A name that is both is the
  // folder's.
  absl::StatusOr<std::vector<std::string>> Names(const std::string& folder,
                                                 std::string_view start = "");
  // Of what one of those two has found.
  bool IsFolder(const std::string& url);
  absl::StatusOr<ObjectInfo> Version(const std::string& url);

  // Nothing if the cache has no room for it.
  absl::StatusOr<std::optional<Bytes>> MapIfCached(const std::string& url);
  // What the cache has no room for goes to a nameless temporary file.
  absl::StatusOr<Bytes> Map(const std::string& url);
  // Past the cache. The range must lie within the object.
  absl::Status Read(const std::string& url, uint64_t offset, std::span<char> into);

  // Whether some thread is fetching an object, which takes a bounded time.
  bool busy() const { return busy_ > 0; }
  // From now on, no request is tried again.
  void GiveUp() { given_up_ = true; }

 private:
  struct Place {
    ObjectStore* store;
    std::string key;
  };
  struct Seen {
    uint64_t size;
    std::string etag;
  };

  absl::StatusOr<Place> Locate(const std::string& url);
  absl::StatusOr<ObjectCache*> Cache();
  absl::Status Download(const std::string& url, const FileDescriptor& file,
                        const std::filesystem::path& path, std::string_view remedy);
  bool KeepTrying(const absl::Status& failure);

  const Options options_;
  std::atomic<int> busy_ = 0;
  std::atomic<bool> given_up_ = false;
  std::mutex mutex_;  // Guards the rest.
  std::map<std::string, std::unique_ptr<ObjectStore>> buckets_;
  std::optional<ObjectCache> cache_;
  std::unordered_map<std::string, Seen> files_;
  // By URL, without a slash at its end. Their names are empty until they have been listed.
  std::unordered_map<std::string, std::vector<std::string>> folders_;
  std::chrono::steady_clock::time_point next_warning_;
};

}  // namespace accrual

#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "common/store/object_store.h"

namespace accrual {

// The bucket "memory", for tests. It keeps S3's rules, and never tries a call again.
class MemoryStore : public ObjectStore {
 public:
  // Runs ahead of each call with the method's name, and with no lock held, so it may wait or use
  // the store. Its error is the call's. Set it while no call runs.
  std::function<absl::Status(std::string_view method, std::string_view key)> before;

  std::string UrlOf(std::string_view key) const override;
  absl::StatusOr<ObjectInfo> Head(std::string_view key) override;
  absl::StatusOr<std::string> Get(std::string_view key) override;
  absl::Status GetRange(const ObjectInfo& object, uint64_t offset, std::span<char> into) override;
  absl::StatusOr<Listing> List(std::string_view prefix, std::string_view delimiter) override;
  absl::Status Put(std::string_view key, std::string_view bytes, IfExists if_exists) override;
  absl::Status Delete(std::string_view key) override;
  absl::Status DeleteVersion(const ObjectInfo& object) override;
  absl::StatusOr<Upload> CreateUpload(std::string_view key) override;
  absl::StatusOr<std::string> PutPart(const Upload& upload, int number,
                                      std::string_view bytes) override;
  absl::StatusOr<std::string> CopyPart(const Upload& upload, int number, const ObjectInfo& from,
                                       uint64_t offset, uint64_t size) override;
  absl::Status CompleteUpload(const Upload& upload, std::span<const std::string> etags) override;
  absl::Status AbortUpload(const Upload& upload) override;
  absl::StatusOr<std::vector<Upload>> ListUploads(std::string_view prefix) override;

 private:
  struct Object {
    explicit Object(std::string_view content = "");

    std::string bytes;
    std::string etag;
  };
  struct OpenUpload {
    std::string key;
    std::map<int, Object> parts;
  };

  absl::StatusOr<std::unique_lock<std::mutex>> Enter(std::string_view method, std::string_view key);
  // The rest needs the lock.
  absl::StatusOr<const Object*> Find(std::string_view key) const;
  // Without an ETag, of any version.
  absl::StatusOr<std::string_view> Read(const ObjectInfo& version, uint64_t offset,
                                        uint64_t size) const;
  absl::Status Store(std::string_view key, std::string_view bytes, IfExists if_exists);
  absl::StatusOr<OpenUpload*> FindUpload(const Upload& upload);
  absl::StatusOr<std::string> StorePart(const Upload& upload, int number, std::string_view bytes);

  std::mutex mutex_;
  std::map<std::string, Object, std::less<>> objects_;
  std::map<std::string, OpenUpload> uploads_;  // By id.
  int uploads_created_ = 0;
};

}  // namespace accrual

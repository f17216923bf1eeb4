#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accrual {

// S3's limits. Only an upload's last part may be smaller than the least.
inline constexpr uint64_t kLeastPartBytes = uint64_t{5} << 20;
inline constexpr int kMostParts = 10'000;

// The size of all parts but the last, for an object of `size` bytes.
constexpr uint64_t PartBytes(uint64_t size) {
  // Small enough that a lost part is cheap to send again.
  constexpr uint64_t kUsualPartBytes = uint64_t{16} << 20;
  return std::max(kUsualPartBytes, (size + kMostParts - 1) / kMostParts);
}

// One version of an object.
struct ObjectInfo {
  std::string key;
  uint64_t size = 0;
  std::string etag;
};

// Both ascend by their bytes.
struct Listing {
  std::vector<ObjectInfo> objects;
  std::vector<std::string> prefixes;  // Each ends in the delimiter.
};

// A multipart upload. Nothing of it shows until it is completed.
struct Upload {
  std::string key;
  std::string id;
};

enum class IfExists : uint8_t { kReplace, kFail };

// One bucket. Threads may share it. Every call ends, and an error names the object:
//
//   kNotFound            There is no such object or upload.
//   kAlreadyExists       IfExists::kFail has met an object. It may be the caller's own, from an
//                        attempt whose answer was lost.
//   kFailedPrecondition  The object is no longer the version that its ObjectInfo names.
//   kInvalidArgument     The user must act: no bucket, no credentials, no permission, and the like.
//   kUnavailable         The store has failed or is out of reach. A change may have been made.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  // "s3://BUCKET/KEY", for messages.
  virtual std::string UrlOf(std::string_view key) const = 0;

  virtual absl::StatusOr<ObjectInfo> Head(std::string_view key) = 0;
  // All of a small object.
  virtual absl::StatusOr<std::string> Get(std::string_view key) = 0;
  // Fills `into` with bytes of that version, which must lie within it.
  virtual absl::Status GetRange(const ObjectInfo& object, uint64_t offset,
                                std::span<char> into) = 0;
  // All pages. Keys that have a `delimiter` after the prefix are rolled up into prefixes.
  virtual absl::StatusOr<Listing> List(std::string_view prefix, std::string_view delimiter) = 0;

  // One request, so for a small object.
  virtual absl::Status Put(std::string_view key, std::string_view bytes, IfExists if_exists) = 0;
  // An object that does not exist is no failure.
  virtual absl::Status Delete(std::string_view key) = 0;
  // Only that version. Some stores refuse the condition, and some ignore it.
  virtual absl::Status DeleteVersion(const ObjectInfo& object) = 0;

  // An attempt whose answer was lost may leave another upload of the key open.
  virtual absl::StatusOr<Upload> CreateUpload(std::string_view key) = 0;
  // Parts count from 1. Both return the part's ETag.
  virtual absl::StatusOr<std::string> PutPart(const Upload& upload, int number,
                                              std::string_view bytes) = 0;
  // Reads whichever version is there, since some stores refuse every condition on a source that was
  // uploaded in parts.
  virtual absl::StatusOr<std::string> CopyPart(const Upload& upload, int number,
                                               const ObjectInfo& from, uint64_t offset,
                                               uint64_t size) = 0;
  // Takes the ETags of parts 1, 2 and so on. kNotFound if the upload was aborted, and with some
  // stores also if an attempt whose answer was lost has completed it.
  virtual absl::Status CompleteUpload(const Upload& upload, std::span<const std::string> etags) = 0;
  // An upload that has ended is no failure.
  virtual absl::Status AbortUpload(const Upload& upload) = 0;
  // All pages of the open uploads whose keys start with `prefix`.
  virtual absl::StatusOr<std::vector<Upload>> ListUploads(std::string_view prefix) = 0;
};

}  // namespace accrual

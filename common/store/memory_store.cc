#include "common/store/memory_store.h"

#include <algorithm>

#include "common/base/status.h"

namespace accrual {

MemoryStore::Object::Object(std::string_view content)
    : bytes(content), etag(absl::StrCat(std::hash<std::string_view>()(content))) {}

absl::StatusOr<std::unique_lock<std::mutex>> MemoryStore::Enter(std::string_view method,
                                                                std::string_view key) {
  if (before) RETURN_IF_ERROR(before(method, key));
  return std::unique_lock(mutex_);
}

absl::StatusOr<const MemoryStore::Object*> MemoryStore::Find(std::string_view key) const {
  const auto found = objects_.find(key);
  if (found == objects_.end()) return absl::NotFoundError(UrlOf(key) + ": there is no such object");
  return &found->second;
}

absl::StatusOr<std::string_view> MemoryStore::Read(const ObjectInfo& version, uint64_t offset,
                                                   uint64_t size) const {
  ASSIGN_OR_RETURN(const Object* object, Find(version.key));
  const bool differs = !version.etag.empty() && object->etag != version.etag;
  if (differs || offset + size > object->bytes.size()) {
    return absl::FailedPreconditionError(UrlOf(version.key) + ": has changed in the store");
  }
  return std::string_view(object->bytes).substr(offset, size);
}

absl::Status MemoryStore::Store(std::string_view key, std::string_view bytes, IfExists if_exists) {
  if (if_exists == IfExists::kFail && objects_.contains(key)) {
    return absl::AlreadyExistsError(UrlOf(key) + ": exists already");
  }
  objects_.insert_or_assign(std::string(key), Object(bytes));
  return absl::OkStatus();
}

absl::StatusOr<MemoryStore::OpenUpload*> MemoryStore::FindUpload(const Upload& upload) {
  const auto found = uploads_.find(upload.id);
  if (found != uploads_.end()) return &found->second;
  return absl::NotFoundError(UrlOf(upload.key) + ": the upload has been aborted or completed");
}

absl::StatusOr<std::string> MemoryStore::StorePart(const Upload& upload, int number,
                                                   std::string_view bytes) {
  ASSIGN_OR_RETURN(OpenUpload* const open, FindUpload(upload));
  if (number < 1 || number > kMostParts) return BadInput("no part has the number ", number);
  return (open->parts[number] = Object(bytes)).etag;
}

std::string MemoryStore::UrlOf(std::string_view key) const {
  return absl::StrCat("s3://memory/", key);
}

absl::StatusOr<ObjectInfo> MemoryStore::Head(std::string_view key) {
  ASSIGN_OR_RETURN(const auto lock, Enter("Head", key));
  ASSIGN_OR_RETURN(const Object* object, Find(key));
  return ObjectInfo{std::string(key), object->bytes.size(), object->etag};
}

absl::StatusOr<std::string> MemoryStore::Get(std::string_view key) {
  ASSIGN_OR_RETURN(const auto lock, Enter("Get", key));
  ASSIGN_OR_RETURN(const Object* object, Find(key));
  return object->bytes;
}

absl::Status MemoryStore::GetRange(const ObjectInfo& object, uint64_t offset,
                                   std::span<char> into) {
  ASSIGN_OR_RETURN(const auto lock, Enter("GetRange", object.key));
  ASSIGN_OR_RETURN(const std::string_view bytes, Read(object, offset, into.size()));
  std::ranges::copy(bytes, into.begin());
  return absl::OkStatus();
}

absl::StatusOr<Listing> MemoryStore::List(std::string_view prefix, std::string_view delimiter) {
  ASSIGN_OR_RETURN(const auto lock, Enter("List", prefix));
  Listing listing;
  for (const auto& [key, object] : objects_) {
    if (!key.starts_with(prefix)) continue;
    const size_t end = delimiter.empty() ? std::string::npos : key.find(delimiter, prefix.size());
    if (end == std::string::npos) {
      listing.objects.push_back({key, object.bytes.size(), object.etag});
    } else if (listing.prefixes.empty() || !key.starts_with(listing.prefixes.back())) {
      listing.prefixes.push_back(key.substr(0, end + delimiter.size()));
    }
  }
  return listing;
}

absl::Status MemoryStore::Put(std::string_view key, std::string_view bytes, IfExists if_exists) {
  ASSIGN_OR_RETURN(const auto lock, Enter("Put", key));
  return Store(key, bytes, if_exists);
}

absl::Status MemoryStore::Delete(std::string_view key) {
  ASSIGN_OR_RETURN(const auto lock, Enter("Delete", key));
  objects_.erase(std::string(key));
  return absl::OkStatus();
}

absl::Status MemoryStore::DeleteVersion(const ObjectInfo& object) {
  ASSIGN_OR_RETURN(const auto lock, Enter("DeleteVersion", object.key));
  if (objects_.contains(object.key)) RETURN_IF_ERROR(Read(object, 0, 0).status());
  objects_.erase(object.key);
  return absl::OkStatus();
}

absl::StatusOr<Upload> MemoryStore::CreateUpload(std::string_view key) {
  ASSIGN_OR_RETURN(const auto lock, Enter("CreateUpload", key));
  Upload upload{std::string(key), absl::StrCat(++uploads_created_)};
  uploads_[upload.id].key = key;
  return upload;
}

absl::StatusOr<std::string> MemoryStore::PutPart(const Upload& upload, int number,
                                                 std::string_view bytes) {
  ASSIGN_OR_RETURN(const auto lock, Enter("PutPart", upload.key));
  return StorePart(upload, number, bytes);
}

absl::StatusOr<std::string> MemoryStore::CopyPart(const Upload& upload, int number,
                                                  const ObjectInfo& from, uint64_t offset,
                                                  uint64_t size) {
  ASSIGN_OR_RETURN(const auto lock, Enter("CopyPart", upload.key));
  ASSIGN_OR_RETURN(const std::string_view bytes, Read({from.key, from.size, ""}, offset, size));
  return StorePart(upload, number, bytes);
}

absl::Status MemoryStore::CompleteUpload(const Upload& upload, std::span<const std::string> etags) {
  ASSIGN_OR_RETURN(const auto lock, Enter("CompleteUpload", upload.key));
  ASSIGN_OR_RETURN(OpenUpload* const open, FindUpload(upload));
  if (etags.empty()) return BadInput("an upload needs a part");
  std::string bytes;
  for (size_t i = 0; i < etags.size(); ++i) {
    const auto part = open->parts.find(static_cast<int>(i) + 1);
    if (part == open->parts.end() || part->second.etag != etags[i]) return BadInput("InvalidPart");
    if (i + 1 < etags.size() && part->second.bytes.size() < kLeastPartBytes) {
      return BadInput("EntityTooSmall");
    }
    bytes += part->second.bytes;
  }
  RETURN_IF_ERROR(Store(upload.key, bytes, IfExists::kReplace));
  uploads_.erase(upload.id);
  return absl::OkStatus();
}

absl::Status MemoryStore::AbortUpload(const Upload& upload) {
  ASSIGN_OR_RETURN(const auto lock, Enter("AbortUpload", upload.key));
  uploads_.erase(upload.id);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Upload>> MemoryStore::ListUploads(std::string_view prefix) {
  ASSIGN_OR_RETURN(const auto lock, Enter("ListUploads", prefix));
  std::vector<Upload> uploads;
  for (const auto& [id, open] : uploads_) {
    if (open.key.starts_with(prefix)) uploads.push_back({open.key, id});
  }
  return uploads;
}

}  // namespace accrual

#include "common/store/transfer.h"

#include <absl/functional/function_ref.h>

#include <algorithm>

#include "common/base/status.h"

namespace accrual {
namespace {

using Etags = absl::StatusOr<std::vector<std::string>>;

// Small enough that a lost part is cheap to send again.
constexpr uint64_t kUsualPartBytes = uint64_t{16} << 20;
static_assert(kUsualPartBytes >= kLeastPartBytes);

uint64_t SizeOf(const std::vector<std::string_view>& pieces) {
  uint64_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  return size;
}

// A range of the joined pieces, which is copied to `joined` only if it lies in several.
std::string_view Slice(const std::vector<std::string_view>& pieces, uint64_t offset, uint64_t size,
                       std::string& joined) {
  joined.clear();
  for (const std::string_view piece : pieces) {
    const uint64_t skipped = std::min<uint64_t>(offset, piece.size());
    offset -= skipped;
    const std::string_view taken = piece.substr(skipped, size - joined.size());
    if (taken.size() == size) return taken;
    joined += taken;
  }
  return joined;
}

Etags ForEachPart(uint64_t size,
                  absl::FunctionRef<absl::StatusOr<std::string>(int, uint64_t, uint64_t)> send) {
  const uint64_t part = PartBytes(size);
  std::vector<std::string> etags;
  for (uint64_t offset = 0; offset < size || etags.empty(); offset += part) {
    const int number = static_cast<int>(etags.size()) + 1;
    ASSIGN_OR_RETURN(std::string etag, send(number, offset, std::min(part, size - offset)));
    etags.push_back(std::move(etag));
  }
  return etags;
}

absl::Status ThroughUpload(ObjectStore& store, std::string_view key, IfExists if_exists,
                           absl::FunctionRef<Etags(const Upload&)> fill) {
  ASSIGN_OR_RETURN(const Upload upload, store.CreateUpload(key));
  const Etags etags = fill(upload);
  absl::Status status =
      etags.ok() ? store.CompleteUpload(upload, *etags, if_exists) : etags.status();
  if (!status.ok()) store.AbortUpload(upload).IgnoreError();
  return status;
}

}  // namespace

uint64_t PartBytes(uint64_t size) {
  return std::max(kUsualPartBytes, (size + kMostParts - 1) / kMostParts);
}

Etags PutParts(ObjectStore& store, const Upload& upload,
               const std::vector<std::string_view>& pieces) {
  std::string joined;
  return ForEachPart(SizeOf(pieces), [&](int number, uint64_t offset, uint64_t size) {
    return store.PutPart(upload, number, Slice(pieces, offset, size, joined));
  });
}

Etags CopyParts(ObjectStore& store, const Upload& upload, const ObjectInfo& from) {
  Etags etags = ForEachPart(from.size, [&](int number, uint64_t offset, uint64_t size) {
    return store.CopyPart(upload, number, from, offset, size);
  });
  if (!etags.ok()) return etags;
  // Otherwise the parts may be of two versions.
  ASSIGN_OR_RETURN(const ObjectInfo now, store.Head(from.key));
  if (now.etag == from.etag) return etags;
  return absl::FailedPreconditionError(store.UrlOf(from.key) + ": has changed in the store");
}

absl::Status WriteObject(ObjectStore& store, std::string_view key,
                         const std::vector<std::string_view>& pieces, IfExists if_exists) {
  if (const uint64_t size = SizeOf(pieces); size <= kUsualPartBytes) {
    std::string joined;
    return store.Put(key, Slice(pieces, 0, size, joined), if_exists);
  }
  return ThroughUpload(store, key, if_exists,
                       [&](const Upload& upload) { return PutParts(store, upload, pieces); });
}

absl::Status CopyObject(ObjectStore& store, const ObjectInfo& from, std::string_view to) {
  if (from.size <= kUsualPartBytes) return store.Copy(from, to);
  return ThroughUpload(store, to, IfExists::kReplace,
                       [&](const Upload& upload) { return CopyParts(store, upload, from); });
}

}  // namespace accrual

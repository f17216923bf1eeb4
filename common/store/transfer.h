// Writes and copies objects of any size, within S3's limits.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/store/object_store.h"

namespace accrual {

// The size of all parts but the last, for an object of `size` bytes.
uint64_t PartBytes(uint64_t size);

// Both fill an upload with at least one part, and return the ETags that complete it.
absl::StatusOr<std::vector<std::string>> PutParts(ObjectStore& store, const Upload& upload,
                                                  const std::vector<std::string_view>& pieces);
absl::StatusOr<std::vector<std::string>> CopyParts(ObjectStore& store, const Upload& upload,
                                                   const ObjectInfo& from);

// Both are atomic: one request if the object fits a part, and otherwise an upload, which a failure
// aborts.
absl::Status WriteObject(ObjectStore& store, std::string_view key,
                         const std::vector<std::string_view>& pieces,
                         IfExists if_exists = IfExists::kReplace);
absl::Status CopyObject(ObjectStore& store, const ObjectInfo& from, std::string_view to);

}  // namespace accrual

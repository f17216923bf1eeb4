// A local folder for what a finished run could not upload. It has the files under their own names,
// and in .uploads the changes that are left, from which a later process goes on.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "server/bucket/change.h"

namespace accrual {

struct KeptChanges {
  std::optional<int64_t> term;  // The last that their maker held.
  std::vector<Change> changes;
};

std::filesystem::path KeptFolder(const std::filesystem::path& staging, std::string_view url);

// Replaces the folder. `files` are writes, of all that is to be there by name.
absl::Status Keep(const std::filesystem::path& folder, KeptChanges kept,
                  const std::vector<Change>& files);

// Empty if the folder has none.
absl::StatusOr<std::optional<KeptChanges>> ReadKept(const std::filesystem::path& folder);
// For changes that ReadKept has returned, once some of them are made.
absl::Status RewriteKept(const std::filesystem::path& folder, const KeptChanges& kept);

}  // namespace accrual

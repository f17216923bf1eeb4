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
  // The last term that their maker held, and its file. That tells its run from any other at the
  // URL.
  int64_t made_in = 0;
  std::string term_text;
  // The same, or the last of a successor that has tried to upload them.
  int64_t term = 0;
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

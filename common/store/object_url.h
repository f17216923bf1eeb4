#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace accrual {

inline constexpr std::string_view kObjectScheme = "s3://";

struct ObjectUrl {
  std::string bucket;
  std::string key;  // As written, so it may be empty or end in a slash.

  std::string ToString() const;
};

inline bool IsObjectUrl(std::string_view path) { return path.starts_with(kObjectScheme); }

// Reads "s3://BUCKET/KEY". An error never repeats text that may hold credentials.
absl::StatusOr<ObjectUrl> ParseObjectUrl(std::string_view text);

// Fails if `text` holds such a URL with credentials in it, or a signature after it.
absl::Status RefuseCredentials(std::string_view text);

}  // namespace accrual

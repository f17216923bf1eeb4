#include "common/store/object_url.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr size_t kMostKeyBytes = 1024;

// Wider than AWS's rule for new buckets, since old ones and other stores have such names.
bool IsBucketName(std::string_view name) {
  return !name.empty() && absl::ascii_isalnum(name[0]) && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  });
}

}  // namespace

std::string ObjectUrl::ToString() const { return absl::StrCat(kObjectScheme, bucket, "/", key); }

absl::Status RefuseCredentials(std::string_view text) {
  if (!IsObjectUrl(text)) return absl::OkStatus();
  text.remove_prefix(kObjectScheme.size());
  // A secret may hold slashes, so the '@' need not come before the first one.
  const std::string_view first = text.substr(0, text.find('/'));
  const bool has_user = absl::StrContains(first, '@') ||
                        (absl::StrContains(text, '@') && absl::StrContains(first, ':') &&
                         !absl::StrContains(first, ":-"));
  const bool is_signed = absl::StrContainsIgnoreCase(text, "X-Amz-Signature=") ||
                         absl::StrContainsIgnoreCase(text, "X-Amz-Credential=");
  if (!has_user && !is_signed) return absl::OkStatus();
  return BadInput("an s3:// path must not hold credentials; write s3://BUCKET/KEY, and set ",
                  "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
}

absl::StatusOr<ObjectUrl> ParseObjectUrl(std::string_view text) {
  RETURN_IF_ERROR(RefuseCredentials(text));
  if (!IsObjectUrl(text)) return BadInput("'", text, "' does not start with ", kObjectScheme);
  auto [bucket, key] = std::pair<std::string, std::string>(
      absl::StrSplit(text.substr(kObjectScheme.size()), absl::MaxSplits('/', 1)));
  if (!IsBucketName(bucket)) {
    return BadInput("an s3:// path must start with a bucket's name, of letters, digits, '.', '-' ",
                    "and '_'; write s3://BUCKET/KEY, and put a host in AWS_ENDPOINT_URL");
  }
  if (key.size() > kMostKeyBytes) {
    return BadInput(text, ": a key has at most ", kMostKeyBytes, " bytes; shorten it");
  }
  // HTTP clients resolve these, and would name another object than the one that was signed for.
  for (const std::string_view step : absl::StrSplit(key, '/')) {
    if (step == "." || step == "..") {
      return BadInput(text, ": a bucket has no '", step, "'; write the whole key");
    }
  }
  return ObjectUrl{std::move(bucket), std::move(key)};
}

}  // namespace accrual

#include "common/store/object_url.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <utility>
#include <vector>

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

// `rest` follows the scheme.
bool StartsWithCredentials(std::string_view rest) {
  const std::string_view url = rest.substr(0, rest.find_first_of(" \t\r\n,'\""));
  // A secret may hold slashes, so the '@' need not come before the first one.
  const std::string_view first = url.substr(0, url.find('/'));
  return absl::StrContains(first, '@') ||
         (absl::StrContains(url, '@') && absl::StrContains(first, ':') &&
          !absl::StrContains(first, ":-")) ||
         absl::StrContainsIgnoreCase(url, "X-Amz-Signature=") ||
         absl::StrContainsIgnoreCase(url, "X-Amz-Credential=");
}

}  // namespace

std::string ObjectUrl::ToString() const { return absl::StrCat(kObjectScheme, bucket, "/", key); }

absl::Status RefuseCredentials(std::string_view text) {
  const std::vector<std::string_view> pieces = absl::StrSplit(text, kObjectScheme);
  if (std::none_of(pieces.begin() + 1, pieces.end(), StartsWithCredentials))
    return absl::OkStatus();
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

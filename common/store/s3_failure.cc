#include "common/store/s3_failure.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "common/base/status.h"

namespace accrual {
namespace {

// Stores and proxies quote the request, whose signature we do not know. It is a long word with
// digits.
bool MayBeSecret(std::string_view word, const S3Failure& failure) {
  constexpr size_t kShortestKey = 20;
  return (word.size() >= kShortestKey && std::ranges::any_of(word, absl::ascii_isdigit)) ||
         std::ranges::any_of(failure.credentials, [&](const std::string& secret) {
           return !secret.empty() && absl::StrContains(word, secret);
         });
}

std::string Describe(const S3Failure& failure) {
  constexpr size_t kMostBytes = 300;
  const std::string text = absl::StrCat(failure.code, " ", failure.message);
  std::vector<std::string_view> words =
      absl::StrSplit(text, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty());
  for (std::string_view& word : words) {
    if (MayBeSecret(word, failure)) word = "[hidden]";
  }
  const std::string said = absl::StrJoin(words, " ").substr(0, kMostBytes);
  const std::string_view trimmed = absl::StripSuffix(said, ".");
  return failure.http > 0 ? absl::StrCat("HTTP ", failure.http, " ", trimmed)
                          : std::string(trimmed);
}

absl::Status WithoutAnswer(const S3Failure& failure, std::string_view said) {
  // These two are a certificate that is not trusted, and a bundle that cannot be read.
  if (failure.message.starts_with("curlCode: 60,") ||
      failure.message.starts_with("curlCode: 77,")) {
    return BadInput("cannot trust the store's certificate (", said,
                    "); set AWS_CA_BUNDLE to a PEM file with its authority");
  }
  return absl::UnavailableError(absl::StrCat("the store does not answer (", said, ")"));
}

}  // namespace

absl::Status ToStatus(const S3Failure& failure) {
  const int http = failure.http;
  const std::string said = Describe(failure);
  const auto is = [&](std::initializer_list<std::string_view> codes) {
    return std::ranges::find(codes, failure.code) != codes.end();
  };
  if (http <= 0) return WithoutAnswer(failure, said);
  if (is({"NoSuchBucket"})) {
    return BadInput("there is no such bucket; check its name and AWS_ENDPOINT_URL, or create it");
  }
  if (is({"NoSuchUpload"})) return absl::NotFoundError("the upload has been aborted or completed");
  if (is({"NoSuchKey"})) return absl::NotFoundError("there is no such object");
  if (http == 412 && failure.only_if_absent) return absl::AlreadyExistsError("exists already");
  if (http == 412 || http == 416) return absl::FailedPreconditionError("has changed in the store");
  // A copy or a completion can fail after its 200 has been sent. A 409 is a race between writers.
  // Any other 404 may be a gateway's, while the store behind it restarts.
  if (http < 300 || http == 307 || http == 404 || http == 408 || http == 409 || http == 429 ||
      (http >= 500 && http != 501) || is({"RequestTimeout", "IncompleteBody", "BadDigest"})) {
    return absl::UnavailableError(absl::StrCat("the store has failed (", said, ")"));
  }
  const bool expired = is({"ExpiredToken", "TokenRefreshRequired"});
  // The source of the credentials has worked before, and may give new ones.
  const bool may_pass =
      failure.found_bucket && (expired || (http == 403 && failure.credentials.empty()));
  const auto refusal = [&](std::string_view remedy) {
    const absl::Status status = BadInput("the store refuses (", said, "); ", remedy);
    return may_pass ? absl::UnavailableError(status.message()) : status;
  };
  if (is({"RequestTimeTooSkewed"})) return refusal("set this host's clock");
  if (http == 301 || is({"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"})) {
    return refusal("set AWS_REGION to the bucket's region");
  }
  if (expired || is({"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken"})) {
    return refusal("the credentials are wrong or have expired, so renew them");
  }
  if (is({"InvalidObjectState"})) return refusal("restore the object from its archive");
  if (http != 401 && http != 403) return refusal("check the path and AWS_ENDPOINT_URL");
  return refusal(failure.credentials.empty()
                     ? "found no credentials, so set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                       "or AWS_PROFILE, or give this host a role"
                     : "allow these credentials to list the bucket and to use this object");
}

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <string>
#include <vector>

namespace accrual {

// What became of a request to S3.
struct S3Failure {
  int http = 0;         // Not positive if no whole answer came.
  std::string code;     // Such as "NoSuchKey". Empty if the answer had no body.
  std::string message;  // The store's words, or curl's.
  // The key's id, its secret and the session's token; none if the request was not signed.
  std::vector<std::string> credentials;
  bool only_if_absent = false;  // Whether the request had If-None-Match.
  bool found_bucket = false;    // Whether the bucket has answered an earlier request.
};

// One of the statuses that ObjectStore lists, free of credentials and signatures.
absl::Status ToStatus(const S3Failure& failure);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string_view>

#include "common/store/object_store.h"
#include "common/store/patience.h"

namespace accrual {

// A bucket of S3, or of the store at AWS_ENDPOINT_URL, with the AWS SDK's usual credentials. It
// sends nothing yet. The first call loads the SDK, which is a library of its own since it would
// slow the start of every other process.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenBucket(std::string_view bucket,
                                                        const Patience& patience);

}  // namespace accrual

// That library's half of OpenBucket.
extern "C" void AccrualOpenBucket(std::string_view bucket, const accrual::Patience& patience,
                                  absl::StatusOr<std::unique_ptr<accrual::ObjectStore>>& store);

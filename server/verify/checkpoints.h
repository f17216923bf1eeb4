#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "proto/checkpoint.pb.h"
#include "server/verify/findings.h"

namespace accrual {

// Checks every checkpoint's files, and that none of them is missing. Returns shard 0's manifests
// of those that the run may resume from, from old to new.
absl::StatusOr<std::vector<v1::Manifest>> VerifyCheckpoints(Findings& findings);

}  // namespace accrual

#pragma once

#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "server/verify/findings.h"

namespace accrual {

void VerifyTables(const std::string& folder, Findings& findings);

// A file of weights, and any tables beside it. Returns whether it was found to have no hash.
bool VerifyModel(const std::string& name, Findings& findings);

// Checks all of a run's models, and that none is missing. `resumable` is from VerifyCheckpoints.
absl::Status VerifyModels(const std::vector<v1::Manifest>& resumable, Findings& findings);

}  // namespace accrual

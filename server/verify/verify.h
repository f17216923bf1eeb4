// Checks stored files against their hashes, also while a job changes them.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/base/disk.h"

namespace accrual {

struct Verdict {
  std::vector<std::string> damage;  // A line for each file.
  std::vector<std::string> notes;
  int checkpoints = 0;
  int models = 0;
};

// They fail only if they cannot tell, as when the folder holds no run.
absl::StatusOr<Verdict> VerifyRun(const Disk& disk);
// Of a file of weights with its tables, or of a folder of tables.
absl::StatusOr<Verdict> VerifyPart(const Disk& disk, const std::string& name);

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <filesystem>

#include "common/job/job.h"

namespace accrual {

// Checks the keys of the job at `path` against each other, fills its defaults in, and adds to its
// warnings.
absl::Status ResolveJob(const std::filesystem::path& path, JobFile& file);

}  // namespace accrual

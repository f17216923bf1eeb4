#pragma once

#include <absl/status/status.h>

#include <string>
#include <vector>

#include "cli/console.h"

namespace accrual {

// Runs `accrual server` and one `accrual worker` for each list of arguments, until the server
// ends, and leaves no process behind. It adds the flags that connect them.
absl::Status Supervise(std::vector<std::string> server,
                       const std::vector<std::vector<std::string>>& workers, Console& console);

}  // namespace accrual

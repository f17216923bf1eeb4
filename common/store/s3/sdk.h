#pragma once

#include <absl/status/status.h>

namespace accrual {

// Starts the AWS SDK if this is the first call: without logs, and with certificate authorities that
// exist on this host. It is never shut down, since threads may use it until the process ends.
absl::Status StartSdk();

}  // namespace accrual

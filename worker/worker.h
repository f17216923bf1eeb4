#pragma once

#include <absl/status/status.h>

#include "common/dial.h"
#include "worker/session.h"

namespace accrual {

// Works for the server, and dials it again whenever it is lost. Returns OK if the job has finished,
// kAborted if the server stopped it, and kCancelled once `options.stop` is requested.
absl::Status RunWorker(Redialer redialer, const Hardware& hardware, const WorkerOptions& options);

}  // namespace accrual

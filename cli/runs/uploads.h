// The start and the end of a server whose output is in a bucket. For a local folder, both do
// nothing.
#pragma once

#include <absl/status/status.h>

#include "server/bucket/open_folder.h"
#include "server/event.h"
#include "server/monitoring/metrics_watcher.h"

namespace accrual {

// Uploads the results that the last holder of shard 0 had to keep. Call it once this server holds
// that shard, and before it looks at the folder's run.
absl::Status UploadKeptResults(OutputFolder& folder);

// Waits for the last files and their uploads, and returns how the server ends. Results that the
// store does not take are kept, if the server `leads` and the job has finished.
absl::Status EndUploads(OutputFolder& folder, const Runtime& runtime, MetricsWatcher& watcher,
                        bool leads, absl::Status outcome);

}  // namespace accrual

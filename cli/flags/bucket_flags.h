#pragma once

#include <CLI/CLI.hpp>

#include "server/bucket/bucket_options.h"

namespace accrual {

// For a command that only reads runs, whose user is waiting.
inline BucketOptions ReadersBucketOptions() { return {.timeout_seconds = 30}; }

// --staging and --store-timeout.
void AddBucketFlags(CLI::App& app, BucketOptions& options);

}  // namespace accrual

#include "cli/flags/bucket_flags.h"

namespace accrual {

void AddBucketFlags(CLI::App& app, BucketOptions& options) {
  app.add_option("--staging", options.staging,
                 "Local room for a run in a bucket (default: ~/.cache/accrual/staging)")
      ->type_name("DIR");
  app.add_option("--store-timeout", options.timeout_seconds,
                 "How long to wait for a run's bucket that is down")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""))
      ->capture_default_str();
}

}  // namespace accrual

#include "cli/runs/uploads.h"

#include <spdlog/spdlog.h>

#include <future>

#include "common/base/status.h"
#include "common/base/text.h"
#include "launcher/exit_code.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

absl::Status NotUploaded(const absl::Status& cause, const std::filesystem::path& kept) {
  return WithExitCode(
      absl::UnavailableError(absl::StrCat(
          "the job has finished, but its results could not be uploaded (", cause.message(),
          "). They are kept in ", kept.string(), "; once the store is back, the same command on ",
          "this host, without any --overwrite, uploads them")),
      kExitNotUploaded);
}

void AwaitBackground(const Runtime& runtime) {
  const auto idle = std::make_shared<std::promise<void>>();
  const std::future<void> done = idle->get_future();
  runtime.background([idle] {
    idle->set_value();
    return std::nullopt;
  });
  done.wait();
}

}  // namespace

absl::Status UploadKeptResults(OutputFolder& folder) {
  BucketDisk* bucket = folder.bucket();
  if (bucket == nullptr) return absl::OkStatus();
  absl::Status status = bucket->UploadKept();
  if (!absl::IsUnavailable(status) || !bucket->failure().ok()) return status;
  ASSIGN_OR_RETURN(const std::filesystem::path kept, bucket->KeptPath());
  return NotUploaded(status, kept);
}

absl::Status EndUploads(OutputFolder& folder, const Runtime& runtime, MetricsWatcher& watcher,
                        bool leads, absl::Status outcome) {
  BucketDisk* bucket = folder.bucket();
  if (bucket == nullptr || ExitCodeOf(outcome) == kExitNotUploaded) return outcome;
  // Any other outcome may stem from a file that only seemed to be missing. But a failed disk takes
  // no summary, so these results were whole before it failed.
  const bool has_results = outcome.ok() && leads && bucket->IsUploading(kSummaryFile);
  if (!has_results) RETURN_IF_ERROR(bucket->failure());
  AwaitBackground(runtime);
  watcher.Finish();
  const absl::Status stored = AwaitStored(*bucket);
  if (stored.ok()) return outcome;
  if (!outcome.ok() || !leads) {
    spdlog::warn("the last files were not uploaded: {}", Printable(stored.message()));
    return outcome;
  }
  if (stored == LockedOut(*bucket)) return LockedOut(*bucket);
  const absl::StatusOr<std::filesystem::path> kept = bucket->KeepLocally();
  if (kept.ok()) return NotUploaded(stored, *kept);
  return absl::UnavailableError(absl::StrCat("the results could be neither uploaded (",
                                             stored.message(), ") nor kept (",
                                             kept.status().message(), "); ", kHowToResume));
}

}  // namespace accrual

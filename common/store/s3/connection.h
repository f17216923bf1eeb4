#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <aws/core/auth/AWSCredentialsProvider.h>
#include <aws/s3/S3Client.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/store/object_store.h"
#include "common/store/patience.h"

namespace accrual {

// The SDK's client for one bucket. It follows the bucket to its region, tries requests again, and
// turns their errors into statuses. Threads may share it.
class S3Connection {
 public:
  template <typename Outcome>
  using ResultOf = std::remove_cvref_t<decltype(std::declval<Outcome>().GetResult())>;

  // After StartSdk.
  static absl::StatusOr<std::unique_ptr<S3Connection>> Open(const Patience& patience);

  // `request` makes one attempt with the client, and returns the SDK's outcome.
  template <typename Request>
  auto Send(const Request& request, IfExists if_exists = IfExists::kReplace) {
    using Outcome = std::invoke_result_t<Request, const Aws::S3::S3Client&>;
    absl::StatusOr<ResultOf<Outcome>> result;
    const absl::Status status = Repeat(if_exists, [&](const Aws::S3::S3Client& client) -> Error {
      Outcome outcome = request(client);
      if (!outcome.IsSuccess()) return outcome.GetError();
      result = outcome.GetResultWithOwnership();
      return std::nullopt;
    });
    if (!status.ok()) result = status;
    return result;
  }

 private:
  using Error = std::optional<Aws::S3::S3Error>;
  using Attempt = absl::FunctionRef<Error(const Aws::S3::S3Client&)>;

  S3Connection(Patience patience, const Aws::S3::S3ClientConfiguration& configuration);

  absl::Status Repeat(IfExists if_exists, Attempt attempt);
  // The client for that region, which stays the one in use. Empty keeps the region.
  std::shared_ptr<const Aws::S3::S3Client> Client(const std::string& region);
  absl::Status Explain(const Aws::S3::S3Error& error, IfExists if_exists);

  const Patience patience_;
  const std::shared_ptr<Aws::Auth::AWSCredentialsProvider> credentials_;
  std::atomic<bool> found_bucket_ = false;  // Whether any answer has shown that it exists.
  std::mutex mutex_;                        // Guards the next two.
  Aws::S3::S3ClientConfiguration configuration_;
  std::shared_ptr<const Aws::S3::S3Client> client_;
};

}  // namespace accrual

#include "common/store/s3/connection.h"

#include <absl/strings/match.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/config/EndpointResolver.h>

#include "common/base/status.h"
#include "common/store/s3_failure.h"

namespace accrual {
namespace {

// More than any caller has threads, since a request waits without end for a free connection.
constexpr unsigned kMostConnections = 256;

// The SDK's chain remembers no failure, and each search of it may wait for a metadata service.
class CredentialSource : public Aws::Auth::AWSCredentialsProvider {
 public:
  explicit CredentialSource(const Aws::S3::S3ClientConfiguration& configuration)
      : chain_(configuration.ResolveCredentialProviderConfig()) {}

  Aws::Auth::AWSCredentials GetAWSCredentials() override {
    // A source that has worked is asked again at once, since every request needs it.
    if (found_) return chain_.GetAWSCredentials();
    const std::lock_guard lock(mutex_);
    if (std::chrono::steady_clock::now() < next_search_) return {};
    Aws::Auth::AWSCredentials keys = chain_.GetAWSCredentials();
    if (keys.IsEmpty()) {
      next_search_ = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    } else {
      found_ = true;
    }
    return keys;
  }

 private:
  Aws::Auth::DefaultAWSCredentialsProviderChain chain_;
  std::atomic<bool> found_ = false;
  std::mutex mutex_;  // Guards the next.
  std::chrono::steady_clock::time_point next_search_;
};

// The region of the bucket, if the store has refused a request for that reason.
std::string RegionIn(const Aws::S3::S3Error& error) {
  const int http = static_cast<int>(error.GetResponseCode());
  const auto region = error.GetResponseHeaders().find("x-amz-bucket-region");
  const bool misdirected = http == 301 || http == 307 || http == 400;
  return misdirected && region != error.GetResponseHeaders().end() ? region->second : "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<S3Connection>> S3Connection::Open(const Patience& patience) {
  Aws::S3::S3ClientConfiguration configuration;
  const std::string endpoint =
      Aws::Config::EndpointResolver::EndpointSource("s3", configuration.profileName);
  const bool has_scheme = endpoint.starts_with("http://") || endpoint.starts_with("https://");
  if (!endpoint.empty() && (!has_scheme || absl::StrContains(endpoint, '@'))) {
    return BadInput("the store's endpoint must be http://HOST[:PORT] or https://HOST[:PORT], ",
                    "without credentials; check AWS_ENDPOINT_URL and AWS_ENDPOINT_URL_S3");
  }
  configuration.endpointOverride = endpoint;
  configuration.useVirtualAddressing = endpoint.empty();
  configuration.allowSystemProxy = true;
  configuration.followRedirects = Aws::Client::FollowRedirectsPolicy::NEVER;
  configuration.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(0);
  // The correction needs the SDK's own retries.
  configuration.enableClockSkewAdjustment = false;
  configuration.maxConnections = kMostConnections;
  configuration.connectTimeoutMs = configuration.requestTimeoutMs =
      std::chrono::milliseconds(patience.silence).count();
  // It costs each put a round trip.
  configuration.disableExpectHeader = true;
  // Many other stores refuse the checksums that the SDK would add.
  configuration.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                                  Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  return std::unique_ptr<S3Connection>(new S3Connection(patience, configuration));
}

S3Connection::S3Connection(Patience patience, const Aws::S3::S3ClientConfiguration& configuration)
    : patience_(std::move(patience)),
      credentials_(std::make_shared<CredentialSource>(configuration)),
      configuration_(configuration),
      client_(std::make_shared<Aws::S3::S3Client>(credentials_, nullptr, configuration_)) {}

std::shared_ptr<const Aws::S3::S3Client> S3Connection::Client(const std::string& region) {
  const std::lock_guard lock(mutex_);
  if (!region.empty() && region != configuration_.region) {
    configuration_.region = region;
    client_ = std::make_shared<Aws::S3::S3Client>(credentials_, nullptr, configuration_);
  }
  return client_;
}

absl::Status S3Connection::Repeat(IfExists if_exists, Attempt attempt) {
  return Retry(patience_, [&] {
    Error error = attempt(*Client(""));
    if (error && !RegionIn(*error).empty()) error = attempt(*Client(RegionIn(*error)));
    if (!error || error->GetExceptionName() == "NoSuchKey") found_bucket_ = true;
    return error ? Explain(*error, if_exists) : absl::OkStatus();
  });
}

absl::Status S3Connection::Explain(const Aws::S3::S3Error& error, IfExists if_exists) {
  using Aws::Client::CoreErrors;
  if (static_cast<CoreErrors>(error.GetErrorType()) == CoreErrors::ENDPOINT_RESOLUTION_FAILURE) {
    return BadInput("cannot tell the store's address; check AWS_REGION and AWS_ENDPOINT_URL");
  }
  S3Failure failure{static_cast<int>(error.GetResponseCode()),
                    error.GetExceptionName(),
                    error.GetMessage(),
                    {},
                    if_exists == IfExists::kFail,
                    found_bucket_};
  // A body that was cut short has the status of the answer that it was to be.
  if (error.GetErrorType() == Aws::S3::S3Errors::NETWORK_CONNECTION) failure.http = 0;
  if (failure.http <= 0) return ToStatus(failure);
  const Aws::Auth::AWSCredentials keys = credentials_->GetAWSCredentials();
  if (!keys.IsEmpty()) {
    failure.credentials = {keys.GetAWSAccessKeyId(), keys.GetAWSSecretKey(),
                           keys.GetSessionToken()};
  }
  return ToStatus(failure);
}

}  // namespace accrual

#include <absl/strings/strip.h>
#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartCopyRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <iostream>

#include "common/base/status.h"
#include "common/store/bucket.h"
#include "common/store/object_url.h"
#include "common/store/s3/connection.h"
#include "common/store/s3/sdk.h"

namespace accrual {
namespace {

namespace model = Aws::S3::Model;
using Aws::S3::S3Client;

// A request's body, which is not copied.
class Body : public std::iostream {
 public:
  explicit Body(std::string_view bytes)
      : std::iostream(nullptr),
        buffer_(reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data())), bytes.size()) {
    rdbuf(&buffer_);
  }

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
};

std::string RangeHeader(uint64_t offset, uint64_t size) {
  return absl::StrCat("bytes=", offset, "-", offset + size - 1);
}

// Some stores quote an ETag in one answer and not in another.
std::string Quoted(std::string_view etag) {
  return absl::StrCat("\"", absl::StripSuffix(absl::StripPrefix(etag, "\""), "\""), "\"");
}

template <typename Outcome>
int HttpOf(const Outcome& outcome) {
  return outcome.IsSuccess() ? 200 : static_cast<int>(outcome.GetError().GetResponseCode());
}

absl::Status UnlessGone(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

// S3 sends the 200 of a copy or a completion before it does the work, and may then break off.
Aws::S3::S3Error BrokenOff() {
  Aws::S3::S3Error error(Aws::Client::AWSError<Aws::S3::S3Errors>(
      Aws::S3::S3Errors::INTERNAL_FAILURE, "", "without an ETag", /*isRetryable=*/true));
  error.SetResponseCode(Aws::Http::HttpResponseCode::OK);
  return error;
}

class S3Store : public ObjectStore {
 public:
  S3Store(std::string_view bucket, std::unique_ptr<S3Connection> connection)
      : bucket_(bucket), connection_(std::move(connection)) {}

  std::string UrlOf(std::string_view key) const override {
    return ObjectUrl{bucket_, std::string(key)}.ToString();
  }

  absl::StatusOr<ObjectInfo> Head(std::string_view key) override {
    const auto head = [&](const S3Client& client) -> model::HeadObjectOutcome {
      auto outcome = client.HeadObject(About<model::HeadObjectRequest>(key));
      if (HttpOf(outcome) / 100 != 4) return outcome;
      // The answer to a HEAD has no body, so only a GET learns the reason.
      const auto reason =
          client.GetObject(About<model::GetObjectRequest>(key).WithRange(RangeHeader(0, 1)));
      // An empty object has no such range.
      if (!reason.IsSuccess() && HttpOf(reason) != 416) return reason.GetError();
      return client.HeadObject(About<model::HeadObjectRequest>(key));
    };
    ASSIGN_OR_RETURN(const auto result, Annotate(connection_->Send(head), UrlOf(key)));
    return ObjectInfo{std::string(key), static_cast<uint64_t>(result.GetContentLength()),
                      Quoted(result.GetETag())};
  }

  absl::StatusOr<std::string> Get(std::string_view key) override {
    ASSIGN_OR_RETURN(const auto result,
                     Send(key, &S3Client::GetObject, About<model::GetObjectRequest>(key)));
    std::ostringstream bytes;
    bytes << result.GetBody().rdbuf();
    return std::move(bytes).str();
  }

  absl::Status GetRange(const ObjectInfo& object, uint64_t offset, std::span<char> into) override {
    if (into.empty()) return absl::OkStatus();
    auto request = About<model::GetObjectRequest>(object.key);
    request.WithRange(RangeHeader(offset, into.size())).WithIfMatch(object.etag);
    ASSIGN_OR_RETURN(const auto result, Send(object.key, &S3Client::GetObject, request));
    // A store or a proxy may have ignored either header.
    if (Quoted(result.GetETag()) != object.etag) {
      return absl::FailedPreconditionError(UrlOf(object.key) + ": has changed in the store");
    }
    std::iostream& body = result.GetBody();
    if (!body.read(into.data(), std::ssize(into)) || body.peek() != EOF) {
      return BadInput(UrlOf(object.key), ": the store sends other bytes than the range that was ",
                      "asked for; check AWS_ENDPOINT_URL and any proxy");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Listing> List(std::string_view prefix, std::string_view delimiter) override {
    model::ListObjectsV2Request request;
    request.WithBucket(bucket_).WithPrefix(std::string(prefix));
    if (!delimiter.empty()) request.SetDelimiter(std::string(delimiter));
    Listing listing;
    // A page may be short, or empty, and still not be the last.
    while (true) {
      ASSIGN_OR_RETURN(const auto page, Send(prefix, &S3Client::ListObjectsV2, request));
      for (const model::Object& object : page.GetContents()) {
        listing.objects.push_back(
            {object.GetKey(), static_cast<uint64_t>(object.GetSize()), Quoted(object.GetETag())});
      }
      for (const model::CommonPrefix& folder : page.GetCommonPrefixes()) {
        listing.prefixes.push_back(folder.GetPrefix());
      }
      if (!page.GetIsTruncated()) break;
      if (page.GetNextContinuationToken() == request.GetContinuationToken()) return Stuck(prefix);
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
    // Stores that keep real folders list in another order.
    std::ranges::sort(listing.objects, {}, &ObjectInfo::key);
    std::ranges::sort(listing.prefixes);
    return listing;
  }

  absl::Status Put(std::string_view key, std::string_view bytes, IfExists if_exists) override {
    auto request = About<model::PutObjectRequest>(key);
    if (if_exists == IfExists::kFail) request.SetIfNoneMatch("*");
    const auto put = [&](const S3Client& client) {
      request.SetBody(std::make_shared<Body>(bytes));
      return client.PutObject(request);
    };
    return Annotate(connection_->Send(put, if_exists).status(), UrlOf(key));
  }

  absl::Status Delete(std::string_view key) override {
    return UnlessGone(
        Send(key, &S3Client::DeleteObject, About<model::DeleteObjectRequest>(key)).status());
  }

  absl::Status DeleteVersion(const ObjectInfo& object) override {
    auto request = About<model::DeleteObjectRequest>(object.key);
    request.SetIfMatch(object.etag);
    return UnlessGone(Send(object.key, &S3Client::DeleteObject, request).status());
  }

  absl::StatusOr<Upload> CreateUpload(std::string_view key) override {
    ASSIGN_OR_RETURN(const auto result, Send(key, &S3Client::CreateMultipartUpload,
                                             About<model::CreateMultipartUploadRequest>(key)));
    return Upload{std::string(key), result.GetUploadId()};
  }

  absl::StatusOr<std::string> PutPart(const Upload& upload, int number,
                                      std::string_view bytes) override {
    auto request = About<model::UploadPartRequest>(upload.key);
    request.WithUploadId(upload.id).WithPartNumber(number);
    const auto put = [&](const S3Client& client) {
      request.SetBody(std::make_shared<Body>(bytes));
      return client.UploadPart(request);
    };
    ASSIGN_OR_RETURN(const auto result, Annotate(connection_->Send(put), UrlOf(upload.key)));
    return result.GetETag();
  }

  absl::StatusOr<std::string> CopyPart(const Upload& upload, int number, const ObjectInfo& from,
                                       uint64_t offset, uint64_t size) override {
    auto request = About<model::UploadPartCopyRequest>(upload.key);
    request.WithUploadId(upload.id).WithPartNumber(number);
    request.SetCopySource(Source(from));
    // S3 takes a range only of a source that is larger than the least part.
    if (size != from.size) request.SetCopySourceRange(RangeHeader(offset, size));
    const auto copy = [&](const S3Client& client) -> model::UploadPartCopyOutcome {
      auto outcome = client.UploadPartCopy(request);
      if (outcome.IsSuccess() && outcome.GetResult().GetCopyPartResult().GetETag().empty())
        return BrokenOff();
      return outcome;
    };
    ASSIGN_OR_RETURN(const auto result, Annotate(connection_->Send(copy), UrlOf(from.key)));
    return result.GetCopyPartResult().GetETag();
  }

  absl::Status CompleteUpload(const Upload& upload, std::span<const std::string> etags) override {
    model::CompletedMultipartUpload parts;
    for (int number = 0; const std::string& etag : etags) {
      parts.AddParts(model::CompletedPart().WithPartNumber(++number).WithETag(etag));
    }
    auto request = About<model::CompleteMultipartUploadRequest>(upload.key);
    request.WithUploadId(upload.id).WithMultipartUpload(std::move(parts));
    const auto complete = [&](const S3Client& client) -> model::CompleteMultipartUploadOutcome {
      auto outcome = client.CompleteMultipartUpload(request);
      if (outcome.IsSuccess() && outcome.GetResult().GetETag().empty()) return BrokenOff();
      return outcome;
    };
    return Annotate(connection_->Send(complete).status(), UrlOf(upload.key));
  }

  absl::Status AbortUpload(const Upload& upload) override {
    auto request = About<model::AbortMultipartUploadRequest>(upload.key);
    request.SetUploadId(upload.id);
    return UnlessGone(Send(upload.key, &S3Client::AbortMultipartUpload, request).status());
  }

  absl::StatusOr<std::vector<Upload>> ListUploads(std::string_view prefix) override {
    model::ListMultipartUploadsRequest request;
    request.WithBucket(bucket_).WithPrefix(std::string(prefix));
    std::vector<Upload> uploads;
    while (true) {
      ASSIGN_OR_RETURN(const auto page, Send(prefix, &S3Client::ListMultipartUploads, request));
      for (const model::MultipartUpload& upload : page.GetUploads()) {
        uploads.push_back({upload.GetKey(), upload.GetUploadId()});
      }
      if (!page.GetIsTruncated()) return uploads;
      if (page.GetNextKeyMarker() == request.GetKeyMarker() &&
          page.GetNextUploadIdMarker() == request.GetUploadIdMarker()) {
        return Stuck(prefix);
      }
      request.WithKeyMarker(page.GetNextKeyMarker())
          .WithUploadIdMarker(page.GetNextUploadIdMarker());
    }
  }

 private:
  template <typename Request>
  Request About(std::string_view key) const {
    Request request;
    request.WithBucket(bucket_).WithKey(std::string(key));
    return request;
  }

  template <typename Outcome, typename Request>
  absl::StatusOr<S3Connection::ResultOf<Outcome>> Send(std::string_view key,
                                                       Outcome (S3Client::*call)(const Request&)
                                                           const,
                                                       const Request& request) {
    const auto attempt = [&](const S3Client& client) { return (client.*call)(request); };
    return Annotate(connection_->Send(attempt), UrlOf(key));
  }

  // The SDK escapes it.
  std::string Source(const ObjectInfo& object) const {
    return absl::StrCat(bucket_, "/", object.key);
  }

  absl::Status Stuck(std::string_view prefix) const {
    return absl::UnavailableError(UrlOf(prefix) + ": the store repeats a page of its list");
  }

  const std::string bucket_;
  const std::unique_ptr<S3Connection> connection_;
};

absl::StatusOr<std::unique_ptr<ObjectStore>> Open(std::string_view bucket,
                                                  const Patience& patience) {
  RETURN_IF_ERROR(StartSdk());
  ASSIGN_OR_RETURN(auto connection, S3Connection::Open(patience));
  return std::make_unique<S3Store>(bucket, std::move(connection));
}

}  // namespace
}  // namespace accrual

[[gnu::visibility("default")]] void AccrualOpenBucket(
    std::string_view bucket, const accrual::Patience& patience,
    absl::StatusOr<std::unique_ptr<accrual::ObjectStore>>& store) {
  store = accrual::Open(bucket, patience);
}

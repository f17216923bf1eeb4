#include "common/store/s3_failure.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

absl::Status Answer(int http, const char* code, const char* message = "") {
  return ToStatus({http, code, message, {"my-id", "my-secret", ""}});
}

TEST(S3FailureTest, TellsWhatMayPassFromWhatIsSettled) {
  for (const absl::Status& status :
       {Answer(-1, "", "curlCode: 28, Timeout was reached"), Answer(503, "SlowDown"),
        Answer(200, "InternalError"), Answer(409, "ConditionalRequestConflict"),
        Answer(400, "RequestTimeout"), Answer(429, ""), Answer(404, ""), Answer(404, "NotFound")}) {
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
  }
  EXPECT_TRUE(absl::IsNotFound(Answer(404, "NoSuchKey")));
  EXPECT_TRUE(absl::IsNotFound(Answer(404, "NoSuchUpload")));
  EXPECT_TRUE(absl::IsFailedPrecondition(Answer(412, "PreconditionFailed")));
  EXPECT_TRUE(absl::IsAlreadyExists(ToStatus({412, "PreconditionFailed", "", {}, true})));
}

TEST(S3FailureTest, NamesTheRemedy) {
  EXPECT_THAT(Answer(404, "NoSuchBucket"), IsBadInput("create it"));
  EXPECT_THAT(Answer(403, "AccessDenied"), IsBadInput("allow these credentials"));
  EXPECT_THAT(ToStatus({403, "AccessDenied", "", {}}), IsBadInput("found no credentials"));
  EXPECT_THAT(Answer(301, "PermanentRedirect"), IsBadInput("AWS_REGION"));
  EXPECT_THAT(Answer(403, "RequestTimeTooSkewed"), IsBadInput("clock"));
  EXPECT_THAT(Answer(400, "ExpiredToken"), IsBadInput("renew"));
  EXPECT_THAT(Answer(501, "NotImplemented"), IsBadInput("AWS_ENDPOINT_URL"));
  EXPECT_THAT(Answer(-1, "", "curlCode: 60, not OK"), IsBadInput("AWS_CA_BUNDLE"));
}

TEST(S3FailureTest, WaitsForNewCredentialsOnceTheBucketHasAnswered) {
  for (S3Failure failure : {S3Failure{400, "ExpiredToken", "", {"my-id"}},
                            S3Failure{400, "TokenRefreshRequired", "", {"my-id"}},
                            S3Failure{403, "AccessDenied", "", {}}}) {
    EXPECT_THAT(ToStatus(failure), IsBadInput("credentials"));
    failure.found_bucket = true;
    EXPECT_TRUE(absl::IsUnavailable(ToStatus(failure))) << failure.code;
  }
  EXPECT_THAT(ToStatus({403, "AccessDenied", "", {"my-id"}, false, true}), IsBadInput("allow"));
}

TEST(S3FailureTest, HidesCredentialsAndSignatures) {
  const absl::Status status = Answer(
      500, "Oops", "Bad Credential=my-id/s3, Signature=0123456789abcdef of\nmy-secret here.");
  EXPECT_EQ(status.message(),
            "the store has failed (HTTP 500 Oops Bad [hidden] [hidden] of [hidden] here)");
}

}  // namespace
}  // namespace accrual

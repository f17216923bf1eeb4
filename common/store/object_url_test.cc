#include "common/store/object_url.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

TEST(ObjectUrlTest, SplitsTheBucketFromTheKey) {
  const ObjectUrl url = ValueOf(ParseObjectUrl("s3://my.bucket/runs/a@2x: b//"));
  EXPECT_EQ(url.bucket, "my.bucket");
  EXPECT_EQ(url.key, "runs/a@2x: b//");
  EXPECT_EQ(ValueOf(ParseObjectUrl("s3://bucket")).ToString(), "s3://bucket/");
}

TEST(ObjectUrlTest, RefusesWhatNamesNoObject) {
  EXPECT_THAT(ParseObjectUrl("s3:///key"), IsBadInput("bucket's name"));
  EXPECT_THAT(ParseObjectUrl("s3://host:9000/bucket"), IsBadInput("AWS_ENDPOINT_URL"));
  EXPECT_THAT(ParseObjectUrl("s3://bucket/a/../b"), IsBadInput("has no '..'"));
  EXPECT_THAT(ParseObjectUrl("s3://bucket/" + std::string(1025, 'k')), IsBadInput("1024 bytes"));
}

TEST(ObjectUrlTest, RefusesCredentialsWithoutRepeatingThem) {
  for (const char* text : {"s3://id:hush@bucket/key", "s3://id:a/hush@bucket", "s3://hush@bucket",
                           "s3://bucket/key?X-Amz-Signature=hush"}) {
    const absl::Status status = ParseObjectUrl(text).status();
    EXPECT_THAT(status, IsBadInput("must not hold credentials"));
    EXPECT_THAT(status.message(), testing::Not(testing::HasSubstr("hush")));
  }
  EXPECT_FALSE(RefuseCredentials("path: [s3://a/b, '${X:-s3://id:hush@c}']").ok());
  EXPECT_OK(RefuseCredentials("{root: s3://bucket, path: icon@2x.png}"));
  EXPECT_OK(RefuseCredentials("s3://${BUCKET:-mine}/icon@2x.png"));
}

}  // namespace
}  // namespace accrual

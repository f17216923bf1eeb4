#include "common/store/patience.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

TEST(RetryTest, RepeatsOnlyWhatIsUnavailable) {
  int attempts = 0;
  const absl::Status status = Retry(Patience::Long(), [&] {
    return ++attempts < 3 ? absl::UnavailableError("down") : absl::NotFoundError("gone");
  });
  EXPECT_EQ(status, absl::NotFoundError("gone"));
  EXPECT_EQ(attempts, 3);
}

TEST(RetryTest, EndsWhenTimeIsUpOrTheCallerSaysSo) {
  int attempts = 0;
  const auto fail = [&] { return absl::UnavailableError(std::to_string(++attempts)); };
  Patience patience = Patience::Long();
  patience.keep_trying = [](const absl::Status& status) { return status.message() != "2"; };
  EXPECT_EQ(Retry(patience, fail), absl::UnavailableError("2"));
  patience.total = {};
  EXPECT_EQ(Retry(patience, fail), absl::UnavailableError("3"));
}

}  // namespace
}  // namespace accrual

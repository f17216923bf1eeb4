#include "server/standby/terms.h"

#include <map>

#include "common/base/memory_disk.h"
#include "common/base/testing.h"

namespace accrual {
namespace {

constexpr double kLeaseSeconds = 10;

// Its next answer to BeginTerm can get lost. As in a bucket, it can learn of the next term first.
struct LossyDisk : MemoryDisk {
  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override {
    const absl::Status status = MemoryDisk::BeginTerm(shard, term, text);
    return std::exchange(loses_answer, false) ? absl::UnavailableError("timed out") : status;
  }

  absl::StatusOr<std::string> Get(std::string_view name) const override {
    if (locked_out) return LockedOut(*this);
    return MemoryDisk::Get(name);
  }

  bool loses_answer = false;
  bool locked_out = false;
};

class TermsTest : public testing::Test {
 protected:
  std::shared_ptr<Terms> Start() {
    v1::Term own;
    own.set_holder(++servers_);
    own.set_lease_seconds(kLeaseSeconds);
    const auto terms = std::make_shared<Terms>(runtime_, 0, own);
    terms->Follow();
    return terms;
  }

  std::shared_ptr<Terms> Hold(int64_t number) {
    const std::shared_ptr<Terms> terms = Start();
    terms->Claim(number, /*paired=*/true, /*insist=*/false);
    Pass(0);
    return terms;
  }

  void Pass(double seconds) {
    const double end = now_ + seconds;
    while (!tasks_.empty() && tasks_.begin()->first <= end) {
      const auto next = tasks_.extract(tasks_.begin());
      now_ = next.key();
      next.mapped()();
    }
    now_ = end;
  }

  LossyDisk disk_;
  double now_ = 0;
  int servers_ = 0;
  std::multimap<double, Runtime::Task> tasks_;
  const Runtime runtime_{
      .disk = disk_,
      .clock = [this] { return now_; },
      .background = {},
      .later = [this](double delay,
                      Runtime::Task task) { tasks_.emplace(now_ + delay, std::move(task)); }};
};

TEST_F(TermsTest, FindsTheNewestOfAnyNumber) {
  for (int number = 1; number <= 40; ++number) {
    ASSERT_TRUE(Hold(number)->view().held);
    const std::shared_ptr<Terms> reader = Start();
    Pass(0);
    EXPECT_EQ(reader->view().newest.number(), number);
  }
}

TEST_F(TermsTest, OneOfTwoClaimsWinsAndTheHolderLearnsOfIt) {
  const std::shared_ptr<Terms> first = Hold(1);
  const std::shared_ptr<Terms> second = Hold(2);
  EXPECT_FALSE(Hold(2)->view().held);
  Pass(kLeaseSeconds / 5);
  EXPECT_TRUE(first->view().lost);
  EXPECT_TRUE(first->Release());
  EXPECT_FALSE(second->Release());
}

TEST_F(TermsTest, AHolderWhoseDiskIsLockedOutHasLost) {
  const std::shared_ptr<Terms> holder = Hold(1);
  disk_.locked_out = true;
  EXPECT_TRUE(holder->Release());
}

TEST_F(TermsTest, AClaimWhoseAnswerWasLostStillCounts) {
  disk_.loses_answer = true;
  const std::shared_ptr<Terms> terms = Hold(1);
  EXPECT_FALSE(terms->view().held);
  Pass(kLeaseSeconds / 2);
  EXPECT_TRUE(terms->view().held);
}

TEST_F(TermsTest, SilenceCountsOnlyWhileTheStoreTakesWrites) {
  std::shared_ptr<Terms> holder = Hold(1);
  const std::shared_ptr<Terms> other = Start();
  Pass(3 * kLeaseSeconds);
  EXPECT_TRUE(other->view().alive);
  EXPECT_EQ(other->view().silent_seconds, 0);
  holder.reset();
  disk_.full = true;
  Pass(3 * kLeaseSeconds);
  EXPECT_EQ(other->view().silent_seconds, 0);
  disk_.full = false;
  Pass(kLeaseSeconds);
  EXPECT_EQ(other->view().silent_seconds, kLeaseSeconds);
}

TEST_F(TermsTest, AHolderThatEndsInvitesOthersUnlessItHasAStandby) {
  for (const int number : {1, 2}) {
    const std::shared_ptr<Terms> holder = Hold(number);
    if (number == 2) holder->LeaveToStandby();
    holder->Release();
    const std::shared_ptr<Terms> other = Start();
    Pass(0);
    EXPECT_EQ(other->view().released, number == 1);
  }
}

}  // namespace
}  // namespace accrual

#include "server/schedule/scheduler.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <random>

#include "common/base/testing.h"
#include "common/job/job.h"
#include "common/tensor/sum_tree.h"

namespace accrual {
namespace {

using testing::ElementsAre;

v1::Job MakeJob(const std::vector<std::string>& overrides) {
  return ValueOf(ParseJob(kTestJob, "job", overrides)).job;
}

std::vector<std::string> Show(const std::vector<Grant>& grants) {
  std::vector<std::string> texts;
  texts.reserve(grants.size());
  for (const Grant& grant : grants) {
    texts.push_back(absl::StrCat("w", grant.worker, ":", grant.first, "+", grant.count));
  }
  return texts;
}

TEST(SchedulerTest, DealsSubtreesByLanesAndKeepsThem) {
  const v1::Job job = MakeJob({"training.slots=8"});
  const Plan plan(job, 10000);
  Scheduler scheduler(plan, 0, {});
  scheduler.AddWorker(0, 3);
  scheduler.AddWorker(1, 1);
  for (int round = 0; round < 2; ++round) {
    const std::vector<Grant> grants = scheduler.Dispatch(round, 0);
    EXPECT_THAT(Show(grants), ElementsAre("w0:0+4", "w0:4+2", "w1:6+2"));
    for (const Grant& grant : grants) {
      EXPECT_THAT(scheduler.Dispatch(round, 0), testing::IsEmpty());
      scheduler.Complete(grant.id, 0);
    }
  }
}

TEST(SchedulerTest, RetriesOnceAndElsewhere) {
  for (const char* mode : {"training.consistency=bsp", "training.consistency=asp"}) {
    const v1::Job job = MakeJob({mode, "training.slots=1"});
    const Plan plan(job, 1000);
    Scheduler scheduler(plan, 0, {});
    scheduler.AddWorker(0, 1);
    scheduler.AddWorker(1, 1);
    EXPECT_TRUE(scheduler.Retry(scheduler.Dispatch(0, 0).at(0).id, 2));
    const Grant again = scheduler.Dispatch(0, 0).at(0);
    EXPECT_EQ(again.worker, 1);
    EXPECT_FALSE(scheduler.Retry(again.id, 2));
  }
}

// Workers of one lane, on a clock of the test's own.
class TimedSchedulerTest : public testing::Test {
 protected:
  // Runs a BSP round in which each worker takes that long for a slot. Returns who had how many.
  std::map<WorkerId, int> RunRound(const std::vector<double>& seconds) {
    std::map<WorkerId, int> slots;
    const double start = now_;
    for (const Grant& grant : scheduler_.Dispatch(0, start)) {
      const double end = start + (slots[grant.worker] += grant.count) * seconds[grant.worker];
      scheduler_.Complete(grant.id, end);
      now_ = std::max(now_, end);
    }
    return slots;
  }

  void SetUp() override {
    scheduler_.AddWorker(0, 1);
    scheduler_.AddWorker(1, 1);
  }

  using Shares = std::map<WorkerId, int>;
  const v1::Job job_ = MakeJob({"training.slots=8"});
  const Plan plan_{job_, 1'000'000};
  Scheduler scheduler_{plan_, 0, {}};
  double now_ = 0;
};

TEST_F(TimedSchedulerTest, SlotsFollowSpeedButNotNoise) {
  RunRound({0.01, 1});  // A warm-up.
  for (int i = 0; i < 5; ++i) EXPECT_EQ(RunRound({0.01, 0.011}), (Shares{{0, 4}, {1, 4}}));
  for (int i = 0; i < 3; ++i) RunRound({0.01, 0.04});
  EXPECT_EQ(RunRound({0.01, 0.04}), (Shares{{0, 7}, {1, 1}}));
  EXPECT_NEAR(scheduler_.ExamplesPerSecond(1), 64 / 0.04, 1e-6);
  EXPECT_THAT(scheduler_.SlotsOf(1), ElementsAre(7));
}

TEST_F(TimedSchedulerTest, AWorkerTooSlowForAnySlotIsTriedAgainLater) {
  for (int i = 0; i < 2; ++i) RunRound({0.01, 0.1});
  EXPECT_EQ(RunRound({0.01, 0.1}), (Shares{{0, 8}}));
  for (int i = 0; i < 100; ++i) RunRound({0.01, 0.01});
  EXPECT_EQ(RunRound({0.01, 0.01}), (Shares{{0, 4}, {1, 4}}));
}

TEST_F(TimedSchedulerTest, AMomentOfSlownessCostsAWorkerItsSlotsOnlyBriefly) {
  for (int moment = 0; moment < 10; ++moment) {
    for (int i = 0; i < 5; ++i) RunRound({0.0001, 0.0001});
    for (int i = 0; i < 3; ++i) RunRound({0.0001, 0.001});
    const double start = now_;
    EXPECT_EQ(RunRound({0.0001, 0.0001}), (Shares{{0, 8}}));
    while (now_ < start + 0.06) RunRound({0.0001, 0.0001});
    EXPECT_EQ(RunRound({0.0001, 0.0001}), (Shares{{0, 4}, {1, 4}}));
  }
}

TEST_F(TimedSchedulerTest, AWorkerThatStaysSlowIsTriedLessAndLessOften) {
  int rounds_with_it = 0;
  while (now_ < 7) rounds_with_it += RunRound({0.001, 0.01}).contains(1) ? 1 : 0;
  EXPECT_EQ(rounds_with_it, 8) << "two at the start, and after waits of 0.5, 1 and 2 s";
}

TEST_F(TimedSchedulerTest, APauseOfAllWorkersKeepsTheirSpeeds) {
  for (int i = 0; i < 2; ++i) RunRound({0.01, 0.04});
  now_ += 100;
  EXPECT_EQ(RunRound({0.01, 0.04}), (Shares{{0, 7}, {1, 1}}));
}

TEST_F(TimedSchedulerTest, ANewWorkerGetsWorkInTheNextRound) {
  for (int i = 0; i < 3; ++i) RunRound({1, 1});
  scheduler_.AddWorker(2, 1);
  EXPECT_EQ(RunRound({1, 1, 1})[2], 2);
}

TEST_F(TimedSchedulerTest, AnIdleWorkerRepeatsOverdueWorkAndTheFirstAnswerCounts) {
  for (int i = 0; i < 2; ++i) RunRound({1, 1});
  const std::vector<Grant> grants = scheduler_.Dispatch(0, now_);
  scheduler_.Complete(grants[0].id, now_ + 4);
  EXPECT_THAT(scheduler_.RepeatOverdue(0, now_ + 7), testing::IsEmpty());
  const std::vector<Grant> repeats = scheduler_.RepeatOverdue(0, now_ + 9);
  ASSERT_THAT(Show(repeats), ElementsAre("w0:4+4"));
  scheduler_.Complete(repeats[0].id, now_ += 13);
  EXPECT_EQ(scheduler_.slowest_round(), 3);
  EXPECT_EQ(RunRound({1, 1}), (Shares{{0, 8}})) << "the straggler is still busy";
  EXPECT_TRUE(scheduler_.Find(1, grants[1].id)->superseded);
  scheduler_.Complete(grants[1].id, now_);
  EXPECT_EQ(scheduler_.slowest_round(), 4);
  EXPECT_EQ(RunRound({1, 1}), (Shares{{0, 4}, {1, 4}}));
}

TEST_F(TimedSchedulerTest, AWorkerThatLosesTheRaceStillGetsItsShare) {
  for (int i = 0; i < 2; ++i) RunRound({1, 4});
  const std::vector<Grant> grants = scheduler_.Dispatch(0, now_);
  for (const Grant& grant : grants) {
    if (grant.worker == 0) scheduler_.Complete(grant.id, now_ + grant.turns);
  }
  ASSERT_THAT(Show(scheduler_.RepeatOverdue(0, now_ + 9)), ElementsAre("w0:7+1"));
  scheduler_.Complete(grants.back().id, now_ += 9.5);
  EXPECT_EQ(RunRound({1, 4}), (Shares{{0, 6}, {1, 2}}));
}

TEST_F(TimedSchedulerTest, WorkIsOverdueAtSomePointEvenIfNothingIsMeasured) {
  scheduler_.Dispatch(0, 0);
  scheduler_.AddWorker(2, 1);
  EXPECT_THAT(scheduler_.RepeatOverdue(0, 29), testing::IsEmpty());
  EXPECT_THAT(Show(scheduler_.RepeatOverdue(0, 31)), ElementsAre("w2:0+4"));
}

TEST(SchedulerTest, GivesUpOnWorkThatEveryWorkerDiesOf) {
  const v1::Job job = MakeJob({});
  const Plan plan(job, 1000);
  Scheduler scheduler(plan, 0, {});
  for (WorkerId worker = 1; worker <= Scheduler::kMaxLosses; ++worker) {
    scheduler.AddWorker(worker, 1);
    scheduler.Dispatch(0, 0);
    EXPECT_EQ(scheduler.RemoveWorker(worker).has_value(), worker == Scheduler::kMaxLosses);
  }
}

// Random jobs, with workers that come, go and answer in any order.
TEST(SchedulerTest, EveryRowCountsOnceAnEpochWithinTheStalenessBound) {
  for (int seed = 0; seed < 1500; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
    const auto pick = [&](const std::vector<std::string>& choices) {
      return choices[below(choices.size())];
    };
    const std::vector<std::string> settings = {
        absl::StrCat(
            "training={epochs: 3, slots: ", 1 + below(7), ", batch_size: ", 1 + below(6), ", ",
            pick({"accrue: true", "accrue: false", "consistency: asp",
                  "consistency: asp, max_staleness: 0", "consistency: asp, max_staleness: 2"}),
            ", push_every: ", pick({"1", "3", "epoch"}), "}"),
        "data.partition=" + pick({"disjoint_random", "disjoint_contiguous", "disjoint_round_robin",
                                  "overlap_reshuffle"})};
    const int rows = 1 + below(seed % 2 == 0 ? 8 : 130);
    const int validation_rows = below(2) * below(40);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", ", rows, " rows, ", absl::StrJoin(settings, " ")));
    const v1::Job job = MakeJob(settings);
    const v1::Training& training = job.training();
    const bool bsp = training.consistency() == v1::Training::BSP;
    const Plan plan(job, rows);
    Scheduler scheduler(plan, validation_rows, {});

    std::vector<std::vector<int>> trained(3, std::vector<int>(rows));
    std::vector<int> validated(validation_rows);
    std::vector<double> shares(plan.rounds());
    std::vector<int64_t> missing(plan.rounds());
    for (int64_t round = 0; round < plan.rounds(); ++round) missing[round] = plan.ExamplesIn(round);
    std::vector<WorkerId> workers;
    std::vector<Grant> held;
    int64_t epochs_validated = 0;
    for (int step = 0; !scheduler.finished(); ++step) {
      ASSERT_LT(step, 100'000) << "the job does not end";
      if (workers.empty() || below(20) == 0) {
        scheduler.AddWorker(workers.emplace_back(step), 1 + below(3));
      } else if (below(20) == 0) {
        const WorkerId gone = workers[below(workers.size())];
        scheduler.RemoveWorker(gone);
        std::erase(workers, gone);
        std::erase_if(held, [&](const Grant& grant) { return grant.worker == gone; });
      } else {
        ASSERT_FALSE(held.empty()) << "workers idle while the job is unfinished";
        std::swap(held.back(), held[below(held.size())]);
        const v1::Lease lease = scheduler.Describe(held.back());
        for (const v1::Assignment& assignment : lease.assignments()) {
          const bool train = lease.kind() == v1::Lease::TRAIN;
          for (const uint32_t row : assignment.rows())
            ++(train ? trained[plan.EpochOf(lease.round())] : validated).at(row);
          if (!train) continue;
          shares[lease.round()] += assignment.share();
          missing[lease.round()] -= assignment.rows_size();
        }
        scheduler.Complete(lease.id(), 0);
        held.pop_back();
      }
      if (scheduler.epochs_trained() > epochs_validated) {
        ASSERT_FALSE(scheduler.validating()) << "two epochs ended before one was validated";
        ++epochs_validated;
        scheduler.BeginValidation();
      }
      const int64_t slowest =
          std::ranges::find_if(missing, [](int64_t n) { return n > 0; }) - missing.begin();
      for (const Grant& grant : scheduler.Dispatch(0, 0)) {
        held.push_back(grant);
        if (grant.kind != v1::Lease::TRAIN) continue;
        ASSERT_TRUE(IsTreeNode(grant.first, grant.count, plan.SlotsIn(grant.round)));
        ASSERT_TRUE(grant.count == 1 || (bsp && training.accrue()));
        ASSERT_TRUE(grant.round <= slowest + training.max_staleness() ||
                    (!bsp && !training.has_max_staleness()));
      }
    }
    const int times = job.data().partition() == v1::Data::OVERLAP_RESHUFFLE ? training.slots() : 1;
    ASSERT_THAT(trained, testing::Each(testing::Each(times)));
    ASSERT_THAT(validated, testing::Each(3));
    ASSERT_THAT(shares, testing::Each(testing::DoubleNear(1, 1e-6)));
  }
}

}  // namespace
}  // namespace accrual

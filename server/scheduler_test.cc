#include "server/scheduler.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <random>

#include "common/job.h"
#include "common/sum_tree.h"
#include "common/testing.h"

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
  Scheduler scheduler(plan, 0);
  scheduler.AddWorker(0, 3);
  scheduler.AddWorker(1, 1);
  for (int round = 0; round < 2; ++round) {
    const std::vector<Grant> grants = scheduler.Dispatch(round);
    EXPECT_THAT(Show(grants), ElementsAre("w0:0+4", "w0:4+2", "w1:6+2"));
    for (const Grant& grant : grants) {
      EXPECT_THAT(scheduler.Dispatch(round), testing::IsEmpty());
      scheduler.Complete(grant.id);
    }
  }
}

TEST(SchedulerTest, RetriesOnceAndElsewhere) {
  for (const char* mode : {"training.consistency=bsp", "training.consistency=asp"}) {
    const v1::Job job = MakeJob({mode, "training.slots=1"});
    const Plan plan(job, 1000);
    Scheduler scheduler(plan, 0);
    scheduler.AddWorker(0, 1);
    scheduler.AddWorker(1, 1);
    EXPECT_TRUE(scheduler.Retry(scheduler.Dispatch(0).at(0).id));
    const Grant again = scheduler.Dispatch(0).at(0);
    EXPECT_EQ(again.worker, 1);
    EXPECT_FALSE(scheduler.Retry(again.id));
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
    Scheduler scheduler(plan, validation_rows);

    std::vector<std::vector<int>> trained(3, std::vector<int>(rows));
    std::vector<int> validated(validation_rows);
    std::vector<double> shares(plan.rounds());
    std::vector<int64_t> missing(plan.rounds());
    for (int64_t round = 0; round < plan.rounds(); ++round) missing[round] = plan.ExamplesIn(round);
    std::vector<WorkerId> workers;
    std::vector<Grant> held;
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
        scheduler.Complete(lease.id());
        held.pop_back();
      }
      const int64_t slowest =
          std::ranges::find_if(missing, [](int64_t n) { return n > 0; }) - missing.begin();
      for (const Grant& grant : scheduler.Dispatch(0)) {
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

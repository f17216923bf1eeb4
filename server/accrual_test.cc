#include "server/accrual.h"

#include <algorithm>
#include <cmath>

#include "common/job.h"
#include "common/testing.h"
#include "server/layout.h"

namespace accrual {
namespace {

// A model of one weight, which starts at 1, on slots of 640 rows.
class OneWeight {
 public:
  explicit OneWeight(const std::vector<std::string>& overrides)
      : job_(ValueOf(ParseJob(kTestJob, "job", overrides)).job),
        plan_(job_, int64_t{640} * job_.training().slots()),
        accrual_(plan_, MakeGraph(), CutShards(job_.optimizer(), MakeGraph(), 1)[0], {},
                 {Floats::Filled(1, 1)}) {}

  // Returns the weight afterwards.
  float Push(int round, int slot, float gradient, int64_t version = 0) {
    const float leaf = plan_.Assign(round, slot).share() * gradient;
    accrual_.Add({round, slot, 1, version, Floats::Filled(1, leaf)});
    while (accrual_.update_due()) status_ = accrual_.Update(std::sqrt(accrual_.Squares()[0]));
    return *accrual_.current().weights.data();
  }

  const Accrual& accrual() const { return accrual_; }
  const absl::Status& status() const { return status_; }

 private:
  static v1::Graph MakeGraph() {
    v1::Graph graph;
    graph.set_size(1);
    graph.add_parameters()->add_shape(1);
    return graph;
  }

  v1::Job job_;
  Plan plan_;
  Accrual accrual_;
  absl::Status status_;
};

TEST(AccrualTest, BspUpdatesOnceARound) {
  OneWeight model({});
  EXPECT_EQ(model.Push(0, 1, 4), 1);
  EXPECT_FLOAT_EQ(model.Push(0, 0, 2), 0.7);
  EXPECT_EQ(model.accrual().current().version, 1);
  EXPECT_EQ(model.accrual().position().examples(), 128);
}

TEST(AccrualTest, TheOrderOfArrivalDoesNotShow) {
  // Added from left to right these give 1; in the tree, 0.
  const std::array<float, 4> gradients = {1e8, 1, -1e8, 1};
  std::array<int, 4> order = {0, 1, 2, 3};
  do {
    OneWeight model({"training={slots: 4, reduction: sum}"});
    float weight = 0;
    for (const int slot : order) weight = model.Push(0, slot, gradients[slot]);
    EXPECT_EQ(weight, 1);
  } while (std::ranges::next_permutation(order).found);
}

TEST(AccrualTest, WithoutAccrualItUpdatesInSlotOrder) {
  OneWeight model({"training={slots: 2, accrue: false, reduction: sum}", "optimizer.momentum=0.5"});
  EXPECT_EQ(model.Push(0, 1, 4), 1);
  EXPECT_FLOAT_EQ(model.Push(0, 0, 2), 1 - 0.1 * 2 - 0.1 * (0.5 * 2 + 4));
  EXPECT_EQ(model.accrual().position().staleness_max(), 1);
}

TEST(AccrualTest, ClassicAspSharesOneMomentum) {
  OneWeight model(
      {"training={slots: 2, consistency: asp, staleness_correction: false, reduction: sum}",
       "optimizer.momentum=0.5"});
  EXPECT_FLOAT_EQ(model.Push(0, 1, 4), 0.6);
  EXPECT_NEAR(model.Push(0, 0, 2), 0.6 - 0.1 * (0.5 * 4 + 2), 1e-6);
}

TEST(AccrualTest, CorrectedAspKeepsANesterovMomentumForEachSlot) {
  OneWeight model({"training.consistency=asp", "optimizer.momentum=0.5"});
  const double first = 1 - 0.05 * (4 + 0.5 * 4);
  const double second = first - 0.05 * (2 + 0.5 * 2);
  EXPECT_NEAR(model.Push(0, 1, 4), first, 1e-6);
  EXPECT_NEAR(model.Push(0, 0, 2), second, 1e-6);
  EXPECT_NEAR(model.Push(1, 1, 1, 1), second - 0.05 * (1 + 0.5 * (0.5 * 4 + 1)), 1e-6);
  EXPECT_EQ(model.accrual().position().staleness_sum(), 2);
}

TEST(AccrualTest, CorrectedAspMovesAsFarInARoundAsBsp) {
  for (const char* reduction : {"training.reduction=mean", "training.reduction=sum"}) {
    for (const char* optimizer :
         {"optimizer={type: sgd, lr: 0.01, weight_decay: 1}",
          "optimizer={type: sgd, lr: 0.01, clip_norm: 1}", "optimizer={type: adam, lr: 0.01}",
          "optimizer={type: adamw, lr: 0.01, weight_decay: 1}"}) {
      const auto distance = [&](const char* mode) {
        OneWeight model({reduction, optimizer, mode, "training.slots=4"});
        for (int slot = 0; slot < 3; ++slot) model.Push(0, slot, 2);
        return 1 - model.Push(0, 3, 2);
      };
      EXPECT_NEAR(distance("training.consistency=asp") / distance("training.consistency=bsp"), 1,
                  0.02)
          << reduction << " " << optimizer;
    }
  }
}

TEST(AccrualTest, CorrectedAdagradKeepsPaceWithBsp) {
  const auto distance = [&](const char* mode) {
    OneWeight model(
        {"optimizer={type: adagrad, lr: 0.01, lr_decay: 0.5, initial_accumulator_value: 40}", mode,
         "training.slots=16"});
    float weight = 1;
    for (int i = 0; i < 160; ++i) weight = model.Push(i / 16, i % 16, 2);
    return 1 - weight;
  };
  EXPECT_NEAR(distance("training.consistency=asp") / distance("training.consistency=bsp"), 1, 0.03);
}

TEST(AccrualTest, AnOverflowLeavesTheWeightsAlone) {
  OneWeight model({"training.slots=1", "optimizer.lr=100"});
  EXPECT_EQ(model.Push(0, 0, 1e38), 1);
  EXPECT_FALSE(model.status().ok());
}

}  // namespace
}  // namespace accrual

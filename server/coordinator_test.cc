#include "server/coordinator.h"

#include <nlohmann/json.hpp>

#include "common/job.h"
#include "common/testing.h"

namespace accrual {
namespace {

using testing::HasSubstr;

struct FakeLink : Link {
  void Send(v1::ServerMessage message, Floats weights) override {
    leases.insert(leases.end(), message.leases().begin(), message.leases().end());
    if (weights) weights_sent.push_back(*weights.data());
  }
  void Close(const absl::Status& reason) override {
    if (!std::exchange(closed, true)) status = reason;
  }

  std::deque<v1::Lease> leases;
  std::vector<float> weights_sent;
  bool closed = false;
  absl::Status status;
};

class CoordinatorTest : public testing::Test {
 protected:
  using Worker = std::shared_ptr<FakeLink>;

  void Start(const std::vector<std::string>& overrides, int min_workers = 1) {
    job_ = ValueOf(ParseJob(kTestJob, "job", overrides)).job;
    graph_.set_size(1);
    graph_.add_parameters()->add_shape(1);
    coordinator_ =
        std::make_unique<Coordinator>(job_, graph_, Floats::Filled(1, 1), folder_,
                                      CoordinatorOptions{min_workers, [this] { return now_; }, {}});
  }

  Worker Join(const std::function<void(v1::WorkerMessage&)>& change = [](auto&) {}) {
    v1::WorkerMessage message;
    message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    message.mutable_ready()->set_lanes(1);
    message.mutable_ready()->add_platforms("usual");
    message.mutable_ready()->mutable_train()->set_rows(128);
    if (job_.data().has_validation()) message.mutable_ready()->mutable_validation()->set_rows(10);
    change(message);
    auto worker = std::make_shared<FakeLink>();
    coordinator_->Handle({.link = worker, .message = message});
    return worker;
  }

  // Answers the worker's oldest lease.
  void Answer(const Worker& worker, double loss = 1, double correct = 0) {
    ASSERT_FALSE(worker->leases.empty());
    Event event{.link = worker};
    event.message.mutable_trailer()->set_lease(worker->leases.front().id());
    event.message.mutable_trailer()->set_loss(loss);
    event.message.mutable_trailer()->set_correct(correct);
    if (worker->leases.front().kind() == v1::Lease::TRAIN)
      event.contribution = Floats::Filled(1, 1);
    worker->leases.pop_front();
    coordinator_->Handle(event);
  }

  nlohmann::json Summary() const {
    return nlohmann::json::parse(ValueOf(ReadFile(folder_.path() / kSummaryFile, 10000)));
  }

  v1::Job job_;
  v1::Graph graph_;
  const RunFolder folder_ = ValueOf(RunFolder::Lock(TestFolder()));
  double now_ = 0;
  std::unique_ptr<Coordinator> coordinator_;
};

TEST_F(CoordinatorTest, SpeedLeavesOutWaitingAndValidation) {
  Start({"training.epochs=2", "data.validation={features: x, labels: y}"});
  now_ = 50;
  const Worker worker = Join();
  for (const double correct : {7, 6}) {
    now_ += 1;
    Answer(worker);
    now_ += 100;
    Answer(worker, 5, correct);
  }
  EXPECT_EQ(coordinator_->outcome(), absl::OkStatus());
  EXPECT_TRUE(worker->closed && worker->status.ok());
  EXPECT_THAT(worker->weights_sent, testing::ElementsAre(1, 0.9F, 0.9F - 0.1F))
      << "each version goes out once";
  EXPECT_EQ(Summary()["examples_per_second"], 128);
  EXPECT_EQ(Summary()["validation_accuracy"], 0.6);
  EXPECT_EQ(Summary()["best_epoch"], 1);
  EXPECT_EQ(Summary()["bytes_pulled"], 12);
  EXPECT_EQ(Summary()["exact"], true);
}

TEST_F(CoordinatorTest, ALeaseMovesWhenItsWorkerLeaves) {
  Start({}, 2);
  const Worker stays = Join();
  EXPECT_TRUE(stays->leases.empty());
  const Worker goes = Join();
  coordinator_->Handle({.kind = Event::Kind::kLeft, .link = goes});
  Answer(stays);
  Answer(goes);
  EXPECT_FALSE(coordinator_->outcome());
  Answer(stays);
  EXPECT_EQ(Summary()["examples"], 128);
}

TEST_F(CoordinatorTest, ADuplicateCountsOnceAndCostsTheWorkerItsPlace) {
  Start({}, 2);
  const Worker twice = Join();
  const Worker other = Join();
  twice->leases.push_back(twice->leases.front());
  Answer(twice);
  Answer(twice);
  EXPECT_THAT(twice->status.message(), HasSubstr("does not hold"));
  EXPECT_FALSE(coordinator_->outcome());
  Answer(other);
  EXPECT_EQ(Summary()["updates"], 1);
}

TEST_F(CoordinatorTest, RefusesOddWorkersAndGoesOn) {
  Start({"training.require_exact=true"});
  const Worker good = Join();
  EXPECT_THAT(Join([](auto& m) { m.mutable_hello()->set_protocol_version(99); })->status,
              IsBadInput("protocol 99"));
  EXPECT_THAT(Join([](auto& m) { m.mutable_ready()->mutable_train()->set_fingerprint(1); })->status,
              IsBadInput("data.train differs"));
  EXPECT_THAT(Join([](auto& m) { m.mutable_ready()->set_platforms(0, "other"); })->status,
              IsBadInput("require_exact"));
  EXPECT_TRUE(Join([](auto& m) { m.mutable_ready()->set_lanes(0); })->closed);
  EXPECT_TRUE(Join([](auto& m) { m.clear_hello(); })->closed);
  Answer(good);
  EXPECT_EQ(coordinator_->outcome(), absl::OkStatus());
}

TEST_F(CoordinatorTest, AMixOfWorkersIsNotExact) {
  Start({});
  const Worker first = Join();
  EXPECT_FALSE(Join([](auto& m) { m.mutable_ready()->set_platforms(0, "other"); })->closed);
  Answer(first);
  EXPECT_EQ(Summary()["exact"], false);
}

TEST_F(CoordinatorTest, NanTwiceIsDivergence) {
  Start({"training.epochs=3"});
  const Worker worker = Join();
  Answer(worker, NAN);
  Answer(worker);
  Answer(worker, NAN);
  EXPECT_FALSE(coordinator_->outcome());
  Answer(worker, NAN);
  EXPECT_THAT(worker->status.message(), HasSubstr("diverged in round 2 (epoch 2)"));
  EXPECT_EQ(Summary()["status"], "failed");
  EXPECT_FALSE(std::filesystem::exists(folder_.path() / kModelFile));
}

}  // namespace
}  // namespace accrual

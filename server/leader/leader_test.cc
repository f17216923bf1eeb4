#include "server/leader/leader.h"

#include <nlohmann/json.hpp>

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "common/job/job.h"
#include "server/leader/run_start.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct FakeStream : PeerStream {
  void Accept(const BufferPool&, int) override {}
  void Send(v1::ServerMessage message, Weights weights) override {
    leases.insert(leases.end(), message.leases().begin(), message.leases().end());
    asked |= message.has_wants_weights();
    model_file += std::string(message.model_file());
    if (weights.values) weights_sent.push_back(*weights.values.data());
  }
  void Close(const absl::Status& reason) override {
    if (!std::exchange(closed, true)) status = reason;
  }
  bool TakeHeard() override { return !frozen; }

  std::deque<v1::Lease> leases;
  std::vector<float> weights_sent;
  bool asked = false;
  std::string model_file;
  bool closed = false;
  absl::Status status;
  bool frozen = false;
};

// A model of one weight, and 128 rows: one round an epoch.
class LeaderTest : public testing::Test {
 protected:
  using Worker = std::shared_ptr<FakeStream>;

  LeaderTest() {
    graph_.set_size(1);
    graph_.add_parameters()->add_shape(1);
  }

  void Start(const std::vector<std::string>& overrides, int min_workers = 1,
             LeaderOptions options = {}) {
    job_ = ValueOf(ParseJob(kTestJob, "job", overrides)).job;
    options.min_workers = min_workers;
    options.start_from = FromWeights(HostBuffer::Filled(1, 1));
    leader_ = std::make_unique<Leader>(job_, graph_, runtime_, std::move(options),
                                       Takeover::Alone(runtime_, 0));
  }

  void Restart() {
    leader_ = std::make_unique<Leader>(job_, graph_, runtime_, LeaderOptions{},
                                       Takeover::Alone(runtime_, 0));
    Handle(event::Tick{});
  }

  // With all the background work that follows.
  void Handle(Event event) {
    leader_->Handle(std::move(event));
    for (; !tasks_.empty(); tasks_.pop_front()) {
      if (std::optional<Event> done = tasks_.front()()) leader_->Handle(*std::move(done));
    }
  }

  void Pass(double seconds) {
    for (const double end = now_ + seconds; now_ < end;) {
      now_ += kTickSeconds;
      Handle(event::Tick{});
    }
  }

  Worker Join(const std::function<void(v1::ClientMessage&)>& change = [](auto&) {}) {
    v1::ClientMessage message;
    message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    message.mutable_ready()->set_lanes(1);
    message.mutable_ready()->add_platforms("usual");
    message.mutable_ready()->mutable_train()->set_rows(128);
    if (job_.data().has_validation()) message.mutable_ready()->mutable_validation()->set_rows(10);
    change(message);
    auto worker = std::make_shared<FakeStream>();
    Handle(event::Received{worker, message});
    return worker;
  }

  // Answers the worker's oldest lease.
  void Answer(const Worker& worker, double loss = 1, double correct = 0, float gradient = 1) {
    ASSERT_FALSE(worker->leases.empty());
    event::Received answer{worker, {}};
    answer.message.mutable_trailer()->set_lease(worker->leases.front().id());
    answer.message.mutable_trailer()->set_loss(loss);
    answer.message.mutable_trailer()->set_correct(correct);
    if (worker->leases.front().kind() == v1::Lease::TRAIN) {
      answer.contribution = HostBuffer::Filled(1, gradient);
    }
    worker->leases.pop_front();
    Handle(answer);
  }

  v1::JobStatus Status() {
    const auto status = std::make_shared<v1::JobStatus>();
    Handle(event::Asked{status});
    return *status;
  }

  absl::Status Outcome() const { return leader_->outcome().value_or(absl::UnknownError("none")); }

  nlohmann::json Summary() const {
    return nlohmann::json::parse(ValueOf(disk_.Read(kSummaryFile)).view);
  }

  std::vector<int64_t> Checkpoints() const {
    std::vector<int64_t> versions;
    const CheckpointNames names = ValueOf(CheckpointStore(disk_).ListAll());
    for (const CheckpointName& name : names) versions.push_back(name.id.version);
    return versions;
  }

  v1::Job job_;
  v1::Graph graph_;
  MemoryDisk disk_;
  double now_ = 0;
  std::deque<Runtime::Task> tasks_;
  const Runtime runtime_{disk_, [this] { return now_; },
                         [this](Runtime::Task task) { tasks_.push_back(std::move(task)); }};
  std::unique_ptr<Leader> leader_;
};

TEST_F(LeaderTest, SpeedLeavesOutWaitingAndValidation) {
  Start({"training.epochs=2", "data.validation={features: x, labels: y}"});
  now_ = 50;
  const Worker worker = Join();
  for (const double correct : {7, 6}) {
    now_ += 1;
    Answer(worker);
    now_ += 100;
    Answer(worker, 5, correct);
  }
  EXPECT_EQ(leader_->outcome(), absl::OkStatus());
  EXPECT_TRUE(worker->closed && worker->status.ok());
  EXPECT_THAT(worker->weights_sent, testing::ElementsAre(1, 0.9F, 0.9F - 0.1F))
      << "each version goes out once";
  EXPECT_EQ(Summary()["examples_per_second"], 128);
  EXPECT_EQ(Summary()["validation_accuracy"], 0.6);
  EXPECT_EQ(Summary()["best_epoch"], 1);
  EXPECT_EQ(Summary()["bytes_pulled"], 12);
  EXPECT_EQ(Summary()["exact"], true);
}

TEST_F(LeaderTest, ALeaseMovesWhenItsWorkerLeaves) {
  Start({}, 2);
  const Worker stays = Join();
  EXPECT_TRUE(stays->leases.empty());
  const Worker goes = Join();
  Handle(event::Left{goes});
  Answer(stays);
  Answer(goes);
  EXPECT_FALSE(leader_->outcome());
  Answer(stays);
  EXPECT_EQ(Summary()["examples"], 128);
}

TEST_F(LeaderTest, ADuplicateCountsOnceAndCostsTheWorkerItsPlace) {
  Start({}, 2);
  const Worker twice = Join();
  const Worker other = Join();
  twice->leases.push_back(twice->leases.front());
  Answer(twice);
  Answer(twice);
  EXPECT_THAT(twice->status.message(), HasSubstr("does not hold"));
  EXPECT_FALSE(leader_->outcome());
  Answer(other);
  EXPECT_EQ(Summary()["updates"], 1);
}

TEST_F(LeaderTest, RefusesOddWorkersAndGoesOn) {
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
  EXPECT_EQ(leader_->outcome(), absl::OkStatus());
}

TEST_F(LeaderTest, AMixOfWorkersIsNotExact) {
  Start({});
  const Worker first = Join();
  EXPECT_FALSE(Join([](auto& m) { m.mutable_ready()->set_platforms(0, "other"); })->closed);
  Answer(first);
  EXPECT_EQ(Summary()["exact"], false);
}

TEST_F(LeaderTest, NanTwiceIsDivergence) {
  Start({"training.epochs=3"});
  const Worker worker = Join();
  Answer(worker, NAN);
  Answer(worker);
  Answer(worker, NAN);
  EXPECT_FALSE(leader_->outcome());
  Answer(worker, NAN);
  EXPECT_THAT(worker->status.message(), HasSubstr("diverged in round 2 (epoch 2)"));
  EXPECT_EQ(Summary()["status"], "failed");
  EXPECT_FALSE(disk_.Has(kModelFile));
}

TEST_F(LeaderTest, HeartbeatsKeepALeaseAndSilenceEndsIt) {
  Start({}, 2);
  const Worker slow = Join();
  const Worker frozen = Join();
  Pass(100);
  frozen->frozen = true;
  Pass(9.5);
  EXPECT_FALSE(frozen->closed);
  EXPECT_NEAR(Status().workers(1).seconds_since_contact(), 9.5, 0.1);
  Pass(1);
  EXPECT_THAT(frozen->status.message(), HasSubstr("lease expired"));
  Answer(slow);
  Answer(slow);
  EXPECT_OK(Outcome());
}

TEST_F(LeaderTest, HungWorkIsGivenAwayWithoutTheWorkersHelp) {
  Start({"training.slots=1", "training.batch_size=128"});
  const Worker hung = Join();
  Pass(29);
  EXPECT_EQ(Status().state(), "training");
  Pass(150);
  EXPECT_EQ(Status().state(), "stalled");
  EXPECT_NEAR(Status().workers(0).seconds_stalled(), 179, 0.2);
  Pass(2);
  EXPECT_EQ(hung->status, absl::UnavailableError("it hung for 3m00s in round 1"));
  Answer(Join());
  EXPECT_OK(Outcome());
  EXPECT_EQ(Summary()["examples"], 128);
}

TEST_F(LeaderTest, WorkThatHangsWhereverItRunsStopsTheJobWithACheckpoint) {
  Start({"training.slots=1", "training.batch_size=64"}, 1, {.hang_timeout = 1});
  Worker worker = Join();
  Answer(worker);
  for (const double seconds : {1, 2, 4}) {
    EXPECT_FALSE(leader_->outcome());
    if (worker->closed) worker = Join();
    Pass(seconds + 0.2);
  }
  EXPECT_THAT(Outcome().message(), HasSubstr("in round 2 hangs wherever it runs"));
  EXPECT_THAT(Checkpoints(), ElementsAre(0, 1));
}

TEST_F(LeaderTest, TheServersOwnPauseExpiresNoLease) {
  Start({});
  const Worker worker = Join();
  worker->frozen = true;
  now_ += 1000;
  Pass(1);
  EXPECT_FALSE(worker->closed);
}

TEST_F(LeaderTest, AWorkerWhoseFailuresOthersDoNotRepeatIsDropped) {
  Start({"training.epochs=4"}, 2);
  const Worker bad = Join();
  const Worker good = Join();
  for (int round = 0; round < 3; ++round) {
    EXPECT_FALSE(bad->closed);
    Answer(bad, 1, 0, INFINITY);  // Its trailer admits nothing.
    Answer(good);
    Answer(good);
  }
  EXPECT_THAT(bad->status.message(), HasSubstr("keeps failing"));
  EXPECT_NEAR(good->weights_sent.back(), 1 - 3 * 0.2, 1e-6);
  while (!good->leases.empty()) Answer(good);
  EXPECT_OK(Outcome());
}

TEST_F(LeaderTest, WorkThatFailsWhereverItRunsStopsTheJob) {
  Start({});
  v1::ClientMessage failure;
  failure.set_failure("out of memory");
  for (int i = 0; i < 3; ++i) {
    EXPECT_FALSE(leader_->outcome());
    Handle(event::Received{Join(), failure});
  }
  EXPECT_THAT(Outcome().message(), HasSubstr("round 1 (epoch 1) fails wherever it runs: out of"));
}

TEST_F(LeaderTest, AnAnswerFromBeforeARestartIsRejected) {
  Start({});
  const Worker before = Join();
  Restart();
  const Worker after = Join();
  after->leases = before->leases;
  Answer(after);
  EXPECT_THAT(after->status.message(),
              HasSubstr("from incarnation 1, and the job is in incarnation 2"));
  EXPECT_EQ(Status().updates(), 0);
}

TEST_F(LeaderTest, ACheckpointInMidRoundLeavesThatRoundOut) {
  Start({"training.epochs=2", "optimizer.momentum=0.5"}, 2);
  const Worker first = Join();
  const Worker second = Join();
  Answer(first);
  Answer(second);
  Answer(first, 1000);
  Handle(event::Interrupt{});
  EXPECT_TRUE(absl::IsCancelled(Outcome()));
  EXPECT_TRUE(IsLoss(first->status)) << "workers wait for the server to come back";
  Restart();
  const Worker third = Join();
  Answer(third, 64);
  EXPECT_THAT(third->weights_sent, ElementsAre(0.8F));
  EXPECT_EQ(Summary()["train_loss"], 0.5);
  EXPECT_EQ(Summary()["examples"], 256);
  EXPECT_FLOAT_EQ(*ValueOf(CheckpointStore(disk_).LoadNewestWhole()).buffers[1].data(),
                  0.5 * 2 + 1);
}

TEST_F(LeaderTest, KeepsACheckpointFromBeforeEachHostUpToALimitAndUntilTheEnd) {
  Start({"training.epochs=40", "checkpoint={every_rounds: 1, keep: 1}"});
  for (const int rounds : {5, 8, 2, 6, 4, 3}) {
    const Worker worker =
        Join([&](auto& m) { m.mutable_hello()->set_host(absl::StrCat("host", rounds)); });
    for (int i = 0; i < rounds; ++i) Answer(worker);
    Handle(event::Left{worker});
  }
  // The hosts that came at 15 and at 25 lose the least by going further back.
  EXPECT_THAT(Checkpoints(), ElementsAre(0, 5, 13, 21, 28));
  for (const Worker last = Join(); !leader_->outcome();) Answer(last);
  EXPECT_THAT(Checkpoints(), ElementsAre(40));
}

class AuditTest : public LeaderTest {
 protected:
  // Each answers with the next of its gradients, or with the last of them, until the job ends or a
  // worker's stream does.
  std::vector<Worker> Work(std::vector<std::deque<float>> gradients) {
    Start({"training.slots=1", "training.batch_size=128", "training.audit=1"},
          static_cast<int>(gradients.size()));
    std::vector<Worker> workers;
    workers.reserve(gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) workers.push_back(Join());
    for (size_t i = 0; !workers[i]->closed; i = (i + 1) % workers.size()) {
      if (workers[i]->leases.empty()) continue;
      Answer(workers[i], 1, 0, gradients[i].front());
      if (gradients[i].size() > 1) gradients[i].pop_front();
    }
    return workers;
  }
};

TEST_F(AuditTest, ANegativeDenormalIsAsGoodAsZero) {
  Work({{0.0F}, {-1e-40F}});
  EXPECT_EQ(Summary()["audited_rounds"], 1);
  EXPECT_EQ(Summary()["exact"], true);
}

TEST_F(AuditTest, AThirdOpinionBarsAWorkerBeforeItsResultIsApplied) {
  const std::vector<Worker> workers = Work({{2, 1}, {1}, {1}});
  EXPECT_THAT(workers[0]->status.message(), HasSubstr("computes wrong numbers"));
  EXPECT_TRUE(IsLoss(workers[1]->status) && IsLoss(workers[2]->status));
  EXPECT_EQ(Status().updates(), 0);
  Answer(Join());
  EXPECT_THAT(Summary()["faulty_workers"].dump(), testing::StrEq(R"x(["worker 0 ()"])x"));
  EXPECT_EQ(Summary()["exact"], true);
}

TEST_F(AuditTest, WithoutAMajorityThatHoldsNobodyIsBarred) {
  using Gradients = std::vector<std::deque<float>>;
  for (const auto& [gradients, reason] :
       {std::pair{Gradients{{1}, {2}}, "no third worker agreed"},
        {Gradients{{1}, {2}, {3}}, "no third worker agreed"},
        {Gradients{{2, 1}, {1}}, "worker 0 () computed different numbers when it repeated"},
        {Gradients{{2}, {1}, {1, 1, 1, 2}}, "worker 2 () computed different numbers when"}}) {
    for (const Worker& worker : Work(gradients)) EXPECT_OK(worker->status);
    EXPECT_EQ(Summary()["faulty_workers"], nlohmann::json::array());
    EXPECT_EQ(Summary()["exact"], false);
    EXPECT_THAT(Summary()["inexact_reasons"].dump(), HasSubstr(reason));
  }
}

TEST_F(AuditTest, AMismatchOutlastsARollback) {
  Start({"training.slots=1", "training.epochs=2", "training.batch_size=128", "training.audit=1"},
        2);
  const std::array workers = {Join(), Join()};
  while (Status().updates() == 0) {
    for (const int i : {0, 1}) {
      if (!workers[i]->leases.empty() && Status().updates() == 0)
        Answer(workers[i], 1, 0, i ? 1 : 2);
    }
  }
  Restart();
  for (const Worker worker = Join(); !leader_->outcome();) Answer(worker);
  EXPECT_THAT(Summary()["inexact_reasons"].dump(), HasSubstr("no third worker agreed"));
}

TEST_F(AuditTest, TrainingDoesNotWaitForARepeatThatIsOverdue) {
  Start({"training.slots=1", "training.batch_size=128", "training.audit=1"}, 2);
  const Worker first = Join();
  const Worker slow = Join();
  now_ += 1;
  Answer(first);
  EXPECT_THAT(slow->leases, testing::SizeIs(1));
  Pass(2);
  EXPECT_FALSE(leader_->outcome());
  Pass(1);
  EXPECT_OK(Outcome());
  EXPECT_EQ(Summary()["audited_rounds"], 0);
}

TEST_F(LeaderTest, AFullDiskIsReportedAndKeepsTheOlderCheckpoints) {
  Start({"training.epochs=9", "checkpoint={every_rounds: 1, keep: 2}", "training.audit=0"});
  const Worker worker = Join();
  for (int i = 0; i < 3; ++i) Answer(worker);
  EXPECT_THAT(Checkpoints(), ElementsAre(2, 3));
  disk_.full = true;
  for (int i = 0; i < 3; ++i) Answer(worker);
  EXPECT_THAT(Checkpoints(), ElementsAre(2, 3));
  EXPECT_THAT(Status().checkpoint_error(), HasSubstr("No space left"));
  disk_.full = false;
  Answer(worker);
  EXPECT_THAT(Checkpoints(), ElementsAre(3, 7));
  EXPECT_EQ(Status().checkpoint_error(), "");
  EXPECT_THAT(disk_.files.at("metrics.jsonl"), HasSubstr(R"("epoch":5,)"));
}

TEST_F(LeaderTest, RefusesAContributionOfAnotherSizeThanTheShard) {
  Start({"training.slots=1"});
  const Worker worker = Join();
  event::Received answer{worker, {}, HostBuffer::Filled(2, 1)};
  answer.message.mutable_trailer()->set_lease(worker->leases.front().id());
  Handle(answer);
  EXPECT_THAT(worker->status.message(), HasSubstr("wrong size"));
  EXPECT_EQ(Status().updates(), 0);
  Answer(Join());
  EXPECT_EQ(Status().updates(), 1);
}

TEST_F(LeaderTest, GivesUpWithoutWorkersOnlyIfToldTo) {
  Start({"training.epochs=2"}, 1, {.worker_timeout = 5});
  const Worker worker = Join();
  Pass(6);
  Answer(worker);
  Handle(event::Left{worker});
  Pass(4.5);
  EXPECT_EQ(Status().state(), "waiting for workers");
  Pass(1);
  EXPECT_THAT(Outcome().message(), HasSubstr("no worker for 5s"));
  EXPECT_THAT(Checkpoints(), ElementsAre(0, 1));
  Restart();
  Pass(1000);
  EXPECT_FALSE(leader_->outcome());
}

// The same model, brought by its workers.
class ExternalTest : public LeaderTest {
 protected:
  void Start(std::vector<std::string> overrides = {}) {
    overrides.insert(overrides.end(),
                     {"model=external", "data=null", "loss=null", "training.slots=1"});
    job_ = ValueOf(ParseJob(kTestJob, "job", overrides)).job;
    leader_ = std::make_unique<Leader>(job_, v1::Graph(), runtime_,
                                       LeaderOptions{.start_from = Checkpoint{}},
                                       Takeover::Alone(runtime_, 0));
  }

  Worker Bring(const std::function<void(v1::Ready&)>& change = [](auto&) {}) {
    return Join([&](v1::ClientMessage& message) {
      message.mutable_hello()->set_external(true);
      v1::Parameter& tensor = *message.mutable_ready()->add_tensors();
      tensor.set_name("w");
      tensor.add_shape(1);
      change(*message.mutable_ready());
    });
  }

  void Answer(const Worker& worker, float value) {
    event::Received answer{worker, {}, HostBuffer::Filled(64, value), std::isfinite(value)};
    answer.message.mutable_trailer()->set_lease(
        worker->leases.empty() ? 0 : worker->leases.back().id());
    Handle(answer);
  }
};

TEST_F(ExternalTest, TheNextWorkerIsAskedIfTheFirstFails) {
  Start();
  const Worker lost = Bring();
  const Worker broken = Bring();
  const Worker good = Bring();
  EXPECT_TRUE(lost->asked && !broken->asked);
  Handle(event::Left{lost});
  Answer(broken, NAN);
  EXPECT_THAT(broken->status, IsBadInput("NaN"));
  ASSERT_TRUE(good->asked);
  Answer(good, 7);
  EXPECT_THAT(good->weights_sent, ElementsAre(7));
}

TEST_F(ExternalTest, OddWorkersAreRefusedWithTheDifference) {
  Start({"training.require_exact=true"});
  Answer(Bring(), 7);
  const auto with_tensor = [&](const std::function<void(v1::Parameter&)>& change) {
    return Bring([&](v1::Ready& ready) { change(*ready.mutable_tensors(0)); })->status;
  };
  EXPECT_THAT(with_tensor([](auto& t) { t.add_shape(3); }),
              IsBadInput("w is [1, 3] here and [1] there"));
  EXPECT_THAT(with_tensor([](auto& t) { t.set_name("v"); }), IsBadInput("w is missing here"));
  EXPECT_THAT(with_tensor([](auto& t) { t.add_aliases("v"); }), IsBadInput("tied to v"));
  EXPECT_THAT(with_tensor([](auto& t) { t.add_aliases("w"); }), IsBadInput("taken"));
  EXPECT_THAT(with_tensor([](auto& t) { t.set_frozen(true); }), IsBadInput("nothing to train"));
  EXPECT_THAT(with_tensor([](auto& t) { t.add_shape(-1); }), IsBadInput("invalid"));
  EXPECT_THAT(with_tensor([](auto& t) { t.set_kind(v1::Parameter::WORDS); }),
              IsBadInput("invalid"));
  EXPECT_THAT(with_tensor([](auto& t) { t.add_shape(INT64_MAX); }), IsBadInput("does not fit"));
  EXPECT_THAT(Bring([](auto& r) { r.mutable_train()->set_rows(5); })->status,
              IsBadInput("5 rows against 128"));
  EXPECT_THAT(Bring([](auto& r) { r.set_init_fingerprint(1); })->status,
              IsBadInput("initial weights"));
  EXPECT_THAT(Join()->status, IsBadInput("model: external"));
  EXPECT_FALSE(Bring()->closed);
}

TEST_F(ExternalTest, OtherInitialWeightsAreIgnoredButNotExact) {
  Start();
  const Worker first = Bring();
  Answer(first, 7);
  EXPECT_FALSE(Bring([](auto& ready) { ready.set_init_fingerprint(1); })->closed);
  while (!first->closed) Answer(first, 1);
  EXPECT_EQ(Summary()["exact"], false);
}

TEST_F(ExternalTest, EveryWorkerGetsTheModelAlsoAfterARestartAndAfterTheEnd) {
  Start();
  Answer(Bring(), 7);
  graph_.Clear();
  Restart();
  const Worker worker = Bring();
  EXPECT_FALSE(worker->asked);
  EXPECT_THAT(worker->weights_sent, ElementsAre(7));
  while (!worker->closed) Answer(worker, 1);
  const Worker late = Bring();
  for (const Worker& each : {worker, late}) {
    EXPECT_OK(each->status);
    EXPECT_EQ(each->model_file, disk_.files.at(std::string(kModelFile)));
    EXPECT_TRUE(leader_->delivering());
    Handle(event::Left{each});
  }
  EXPECT_FALSE(leader_->delivering());
}

}  // namespace
}  // namespace accrual

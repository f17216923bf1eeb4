// Real servers and workers as threads of one process, where the sanitizers can see them all.

#include <thread>

#include "client/session.h"
#include "common/base/testing.h"
#include "common/job/job.h"
#include "data/test_files.h"
#include "kernels/cpu/cpu_device.h"
#include "model/initial_weights.h"
#include "model/job_graph.h"
#include "server/follower/follower.h"
#include "server/leader/leader.h"
#include "server/leader/run_start.h"
#include "server/output/run_folder.h"
#include "server/rpc/event_loop.h"
#include "worker/worker.h"

namespace accrual {
namespace {

constexpr std::chrono::minutes kPatience(5);

JobFile MakeJob() {
  const std::filesystem::path folder = TestFolder();
  WriteTestFile(folder / "x.npy", NpyFile({40, 4}, RandomFloats(160, 1)));
  WriteTestFile(folder / "y.npy", NpyFile({40}, std::vector<float>(40, 1)));
  return ValueOf(ParseJob(
      kTestJob, folder / "job.yaml",
      {"model.layers=[linear: {out_features: 32768}, dropout, linear: {out_features: 3}]",
       "training={slots: 4, batch_size: 2, epochs: 12}",
       "data.validation={features: x.npy, labels: y.npy}",
       "optimizer={lr: 0.01, momentum: 0.9, clip_norm: 1}", "checkpoint={every_rounds: 2}"}));
}

class Job {
 public:
  Job(const JobFile& file, int shards) : file_(file), shards_(shards) {}

  // Calls `at_update` on shard 0's thread with each update, and the way to interrupt the shard.
  absl::Status Lead(const std::function<void(BlockingQueue<Event>&)>& at_update) {
    BlockingQueue<Event> events;
    EventLoop loop(*disk_, events);
    LeaderOptions options{.shards = shards_, .watchers = {[&](auto&) { at_update(events); }}};
    if (!ValueOf(FindStoredRun(*disk_))) {
      options.start_from = FromWeights(ValueOf(InitialWeights(file_, graph_)));
    }
    EXPECT_OK(WriteFile(leader_.address_file, {Listen(loop)}));
    Leader leader(file_.job, graph_, loop.runtime(), std::move(options),
                  Takeover::Alone(loop.runtime(), 0));
    return Run(loop, leader);
  }

  absl::Status Follow(BlockingQueue<Event>& events) {
    EventLoop loop(*disk_, events);
    v1::Report::Offer offer;
    offer.set_index(1);
    offer.set_count(shards_);
    offer.set_address(Listen(loop));
    Follower follower(offer, loop.runtime(), Takeover::Alone(loop.runtime(), 1));
    loop.Follow({leader_, kPatience});
    return Run(loop, follower);
  }

  std::jthread StartWorker(int lanes, bool share_memory) {
    return std::jthread([this, lanes, dial = DialOptions{.share_memory = share_memory}](
                            const std::stop_token& stop) {
      Hardware hardware;
      for (int lane = 0; lane < lanes; ++lane) hardware.devices.push_back(MakeCpuDevice(1));
      Worker worker(hardware);
      const absl::Status end = RunClient({leader_, kPatience, dial}, worker,
                                         {.name = "test", .stop = stop, .dial = dial});
      EXPECT_TRUE(end.ok() || absl::IsCancelled(end)) << end;
    });
  }

  std::string Model() const { return std::string(ValueOf(disk_->Read(kModelFile)).view); }

 private:
  static absl::Status Run(EventLoop& loop, StateMachine& machine) {
    absl::Status outcome = loop.Run(machine);
    loop.AnswerLatePeers(machine, {});
    return outcome;
  }

  static std::string Listen(EventLoop& loop) {
    return Address{"127.0.0.1", ValueOf(loop.Listen({.address = {"127.0.0.1", 0}}))}.ToString();
  }

  const JobFile& file_;
  const int shards_;
  const v1::Graph graph_ = ValueOf(BuildGraph(file_));
  const std::unique_ptr<Disk> disk_ = OpenDisk(TestFolder());
  const ServerLocation leader_{"", disk_->PathOf("address")};
};

TEST(OneProcessTest, EveryPartCanGoAndComeBack) {
  const JobFile file = MakeJob();
  Job baseline(file, 1);
  {
    const std::jthread worker = baseline.StartWorker(2, false);
    ASSERT_OK(baseline.Lead([](auto&) {}));
  }

  Job faulted(file, 2);
  std::array<BlockingQueue<Event>, 2> followers_lives;
  const std::jthread follower([&] {
    EXPECT_TRUE(absl::IsCancelled(faulted.Follow(followers_lives[0])));
    EXPECT_OK(faulted.Follow(followers_lives[1]));
  });
  std::array<std::jthread, 3> workers = {
      faulted.StartWorker(1, true), faulted.StartWorker(1, false), faulted.StartWorker(2, true)};
  int updates = 0;
  const auto disturb = [&](BlockingQueue<Event>& leader) {
    if (++updates == 7) workers[0].request_stop();
    if (updates == 14) leader.Push(event::Interrupt{});
    if (updates == 21) followers_lives[0].Push(event::Interrupt{});
  };
  EXPECT_TRUE(absl::IsCancelled(faulted.Lead(disturb)));
  ASSERT_OK(faulted.Lead(disturb));
  EXPECT_TRUE(faulted.Model() == baseline.Model());
}

}  // namespace
}  // namespace accrual

#include "agent/script_runner.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "agent/host_socket.h"
#include "agent/script_table.h"
#include "common/base/testing.h"

namespace accrual {
namespace {

// The script's end of the socket. It leaves its gradient at zero.
class FakeScript {
 public:
  FileDescriptor Connect() {
    std::array<int, 2> ends{};
    ABSL_CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    socket_ = FileDescriptor(ends[0]);
    v1::ToAgent join;
    join.mutable_join()->set_name("fake");
    Send(join);
    return FileDescriptor(ends[1]);
  }

  void Send(const v1::ToAgent& message) {
    const uint64_t size = message.ByteSizeLong();
    std::string bytes(reinterpret_cast<const char*>(&size), sizeof(size));
    ASSERT_OK(WriteAll(socket_, bytes + message.SerializeAsString(), ""));
  }

  // Skips the messages before the next of that kind.
  v1::ToScript Await(v1::ToScript::KindCase kind) {
    v1::ToScript message;
    while (message.kind_case() != kind) {
      uint64_t size = 0;
      ABSL_CHECK_EQ(recv(socket_.get(), &size, sizeof(size), MSG_WAITALL), ssize_t{sizeof(size)});
      std::string bytes(size, '\0');
      ABSL_CHECK_GT(recv(socket_.get(), bytes.data(), size, MSG_WAITALL), 0);
      ABSL_CHECK(message.ParseFromString(bytes));
    }
    return message;
  }

  void Answer(int64_t task, double loss) {
    v1::ToAgent message;
    message.set_task(task);
    message.mutable_answer()->mutable_trailer()->set_loss(loss);
    Send(message);
  }

  void HangUp() { socket_ = FileDescriptor(); }

 private:
  FileDescriptor socket_;
};

TEST(ScriptRunnerTest, AnAnswerFromALostSessionCountsForNothing) {
  Regions regions;
  FakeScript fake;
  ScriptTable table(fake.Connect(), regions);
  const ScriptTable::Lanes lanes = table.AwaitLanes().value_or(ScriptTable::Lanes{});
  v1::Graph graph;
  graph.add_parameters();
  graph.set_size(64);
  const auto weights = std::make_shared<ArrivingWeights>();
  weights->Advance(regions.AllocateHost(64), 64);
  v1::Lease lease;
  lease.add_assignments()->set_slot(0);
  lease.add_assignments()->set_slot(1);
  BlockingQueue<double> losses;
  const LeaseRunner::Callbacks callbacks = {
      [&](const absl::StatusOr<LeaseResult>& result) { losses.Push(result->trailer.loss()); }};

  auto runner = std::make_unique<ScriptRunner>(lanes.scripts, graph, regions, callbacks);
  ASSERT_OK(runner->Submit({lease}, weights));
  const int64_t abandoned = fake.Await(v1::ToScript::kWork).task();
  runner = nullptr;
  fake.Await(v1::ToScript::kLost);

  runner = std::make_unique<ScriptRunner>(lanes.scripts, graph, regions, callbacks);
  ASSERT_OK(runner->Submit({lease}, weights));
  for (const int slot : {0, 1}) {
    const v1::ToScript work = fake.Await(v1::ToScript::kWork);
    ASSERT_EQ(work.work().lease().assignments_size(), 1);
    EXPECT_EQ(work.work().lease().assignments(0).slot(), slot);
    fake.Answer(abandoned, 100);
    fake.Answer(work.task(), 1 + slot);
  }
  EXPECT_EQ(losses.Pop(), 3);

  ASSERT_OK(runner->Submit({lease}, weights));
  fake.HangUp();
  runner = nullptr;
  BlockingQueue<bool> changes;
  const std::stop_callback note(lanes.changed, [&] { changes.Push(true); });
  EXPECT_TRUE(changes.Pop());
  EXPECT_FALSE(table.AwaitLanes());
}

TEST(HostSocketTest, OnlyTheFirstAgentListens) {
  const std::string name = absl::StrCat("accrual-test-", getpid());
  EXPECT_FALSE(IsOwnSocket(name));
  const FileDescriptor listener = ListenOnHost(name);
  ASSERT_TRUE(listener.valid());
  EXPECT_FALSE(ListenOnHost(name).valid());
  EXPECT_TRUE(IsOwnSocket(name));
  EXPECT_TRUE(AcceptOwn(listener).valid());
}

}  // namespace
}  // namespace accrual

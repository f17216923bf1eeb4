#include "client/gradient_sender.h"

#include <algorithm>
#include <thread>

#include "common/base/blocking_queue.h"
#include "common/base/testing.h"
#include "common/tensor/chunks.h"

namespace accrual {
namespace {

constexpr size_t kSize = 2 * kChunkElements + 5;

// A stream whose writers wait until the test runs them.
class FakeConnection : public Connection {
 public:
  void Post(Writer writer) override { writers.Push(std::move(writer)); }
  void SetHeartbeat(double) override {}
  bool Receive(v1::ServerMessage&) override { return false; }
  void Cancel() override { writers.Close(); }
  absl::Status Finish() override { return absl::OkStatus(); }

  // Runs them up to the next trailer. Returns its lease, and what a server would have staged.
  std::pair<int64_t, HostBuffer> NextPush() {
    ChunkAssembler assembler(HostBuffer::Allocate(kSize));
    int64_t lease = 0;
    while (lease == 0) {
      writers.Pop().value_or(nullptr)([&](const v1::ClientMessage& message) {
        if (message.restart()) assembler = ChunkAssembler(HostBuffer::Allocate(kSize));
        if (message.has_contribution()) ValueOf(assembler.Add(message.contribution()));
        lease = message.trailer().lease();
        return true;
      });
    }
    return {lease, assembler.complete() ? assembler.buffer() : HostBuffer()};
  }

  BlockingQueue<Writer> writers;
};

class GradientSenderTest : public testing::Test {
 protected:
  GradientSender MakeSender(const v1::Training& training = {}) {
    v1::Seat seat;
    seat.add_shards()->set_end(kSize);
    return {seat, {&connection_}, training, /*lanes=*/2};
  }

  static v1::Lease Lease(int64_t id) {
    v1::Lease lease;
    lease.set_id(id);
    return lease;
  }

  static LeaseResult Result(int64_t id, bool finite = true) {
    LeaseResult result{{}, HostBuffer::Allocate(kSize)};
    std::ranges::copy(RandomFloats(kSize, id), result.contribution.data());
    result.trailer.set_lease(id);
    result.trailer.set_non_finite(!finite);
    return result;
  }

  bool NextIs(const LeaseResult& result) {
    const auto [lease, values] = connection_.NextPush();
    return lease == result.trailer.lease() && values.bytes() == result.contribution.bytes();
  }

  FakeConnection connection_;
};

TEST_F(GradientSenderTest, BucketsMayLeaveInAnyOrderAndBeTakenBack) {
  GradientSender sender = MakeSender();
  for (const bool restart : {false, true}) {
    LeaseResult result = Result(1);
    result.restart = restart;
    const HostBuffer guess = restart ? Result(2).contribution : result.contribution;
    sender.SendBucket(Lease(1), guess, 64, 128);
    sender.SendBucket(Lease(1), guess, 192, kChunkElements + 256);
    sender.SendBucket(Lease(1), guess, 0, 64);
    sender.Send(result);
    EXPECT_TRUE(NextIs(result));
  }
}

TEST_F(GradientSenderTest, WhatWentAheadIsNotSentAgain) {
  GradientSender sender = MakeSender();
  for (const size_t begin : {kSize - 64, size_t{64}, size_t{0}}) {
    const LeaseResult result = Result(1);
    sender.SendAhead(Lease(1), result.contribution, kSize - 5);
    sender.SendAhead(Lease(1), result.contribution, begin);
    sender.Send(result);
    EXPECT_TRUE(NextIs(result));
  }
}

TEST_F(GradientSenderTest, TheChunksOfTwoLeasesDoNotMix) {
  GradientSender sender = MakeSender();
  const LeaseResult first = Result(1);
  const LeaseResult second = Result(2);
  sender.SendAhead(Lease(1), first.contribution, kSize - 5);
  sender.SendAhead(Lease(2), second.contribution, 64);
  sender.Send(second);
  sender.Send(first);
  EXPECT_TRUE(NextIs(first) && NextIs(second));
}

TEST_F(GradientSenderTest, AResultThatIsNotFiniteGoesWholeOrNotAtAll) {
  GradientSender sender = MakeSender();
  const LeaseResult result = Result(1, /*finite=*/false);
  sender.Send(result);
  EXPECT_FALSE(connection_.NextPush().second);
  sender.SendAhead(Lease(1), result.contribution, 64);
  sender.Send(result);
  EXPECT_TRUE(NextIs(result));
}

TEST_F(GradientSenderTest, AWaitForUnsentContributionsEndsWithThemOrWithTheStream) {
  v1::Training training;
  training.set_compression(v1::Training::Compression::BF16);
  GradientSender sender = MakeSender(training);
  const LeaseResult result = Result(1);
  const auto send_many = [&] {
    for (int i = 0; i < 10; ++i) sender.Send(result);
  };
  std::jthread thread(send_many);
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(connection_.NextPush().second);
  thread.join();
  thread = std::jthread(send_many);
  EXPECT_TRUE(connection_.NextPush().second);
  connection_.Cancel();
}

}  // namespace
}  // namespace accrual

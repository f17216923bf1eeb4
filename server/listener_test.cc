// The two ends of a stream, over real gRPC.
#include "server/listener.h"

#include <thread>

#include "common/chunks.h"
#include "common/dial.h"
#include "common/testing.h"

namespace accrual {
namespace {

using testing::HasSubstr;

constexpr size_t kSize = 2 * kChunkElements + 5;

class ListenerTest : public testing::Test {
 protected:
  void SetUp() override {
    v1::ClientMessage hello;
    hello.mutable_hello()->set_name("test");
    client_->Send(hello, {});
    link_ = Next<event::Received>().link;
    link_->Accept(FloatPool(kSize), 3);
    trailer_.mutable_trailer()->set_lease(7);
  }

  void TearDown() override {
    client_.reset();
    events_.Close();
  }

  template <typename Kind>
  Kind Next() {
    return std::get<Kind>(events_.Pop().value_or(Event()));
  }

  absl::Status ClientsEnd() {
    for (v1::ServerMessage message; client_->Receive(message);) {
    }
    return client_->Finish();
  }

  Mailbox<Event> events_;
  const std::unique_ptr<Listener> listener_ = ValueOf(Listen({"127.0.0.1", 0}, 10, events_));
  const std::string address_ = Address{"127.0.0.1", listener_->port()}.ToString();
  std::unique_ptr<Connection> client_ = ValueOf(Dial(address_, {}));
  std::shared_ptr<Link> link_;
  v1::ClientMessage trailer_;
};

TEST_F(ListenerTest, AContributionComesWhole) {
  client_->Send(trailer_, Floats::Filled(kSize, 3));
  const event::Received received = Next<event::Received>();
  EXPECT_EQ(received.message.trailer().lease(), 7);
  EXPECT_EQ(std::ranges::count(received.contribution.span(), 3), kSize);
}

TEST_F(ListenerTest, APeerIsNotSilentWhileTheServerKeepsItWaiting) {
  client_->Send(trailer_, {});
  event::Received unhandled = Next<event::Received>();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(link_->TakeHeard());
  unhandled = {};
  EXPECT_FALSE(link_->TakeHeard());
}

TEST_F(ListenerTest, AShortContributionNeverComes) {
  client_->Send(trailer_, Floats::Filled(kSize - 1, 3));
  EXPECT_THAT(Next<event::Left>().reason.message(), HasSubstr("too short"));
  EXPECT_TRUE(absl::IsFailedPrecondition(ClientsEnd()));
}

TEST_F(ListenerTest, ALongContributionNeverComes) {
  client_->Send(trailer_, Floats::Filled(kSize + 1, 3));
  EXPECT_THAT(Next<event::Left>().reason.message(), HasSubstr("does not follow"));
}

TEST_F(ListenerTest, ASlowReaderIsCutOffAndItsWeightsAreFreed) {
  // More than any buffer on the way takes.
  const Floats weights = Floats::Filled(32 * kChunkElements, 1);
  Mailbox<int> freed;
  for (int version = 0; version < 10; ++version) {
    link_->Send({},
                {{weights.data(), [&, version](float*) { freed.Push(version); }}, weights.size()});
  }
  EXPECT_THAT(Next<event::Left>().reason.message(), HasSubstr("does not read"));
  for (int version = 0; version < 10; ++version) freed.Pop();
  EXPECT_TRUE(IsLoss(ClientsEnd()));
}

TEST_F(ListenerTest, OrdersGoOutBeforeAFinalWord) {
  v1::ServerMessage message;
  for (int i = 0; i < 100; ++i) {
    message.mutable_order()->set_forget(i);
    link_->Send(message, {});
  }
  link_->Close(absl::OkStatus());
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(client_->Receive(message));
    EXPECT_EQ(message.order().forget(), i);
  }
  EXPECT_OK(ClientsEnd());
}

TEST_F(ListenerTest, APeerThatGoesIsNoticedWhileItsLastMessageWaits) {
  client_->Send(trailer_, {});
  const event::Received unhandled = Next<event::Received>();
  client_->Cancel();
  EXPECT_EQ(Next<event::Left>().link, link_);
}

TEST_F(ListenerTest, AnswersAQuestionOrSaysThatItCannot) {
  const std::jthread machine([&] { Next<event::Asked>().answer->set_state("well"); });
  const std::chrono::minutes timeout(1);
  EXPECT_EQ(ValueOf(FetchStatus(address_, timeout)).state(), "well");
  events_.Close();
  EXPECT_THAT(FetchStatus(address_, timeout).status().message(), HasSubstr("shutting down"));
}

}  // namespace
}  // namespace accrual

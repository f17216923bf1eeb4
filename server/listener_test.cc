// The two ends of a stream, over real gRPC.
#include "server/listener.h"

#include <cmath>
#include <thread>

#include "common/chunks.h"
#include "common/dial.h"
#include "common/testing.h"
#include "common/tls.h"
#include "common/token_tls.h"

namespace accrual {
namespace {

using testing::HasSubstr;

constexpr size_t kSize = 2 * kChunkElements + 5;

class ListenerTest : public testing::Test {
 protected:
  static void SetUpTestSuite() { KeepTlsUntilTheEnd(); }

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

  const Credentials credentials_ = {.token = "the-token-of-the-job"};
  Mailbox<Event> events_;
  const std::unique_ptr<Listener> listener_ =
      ValueOf(Listen({.address = {"127.0.0.1", 0}, .credentials = credentials_}, events_));
  const std::string address_ = Address{"127.0.0.1", listener_->port()}.ToString();
  std::unique_ptr<Connection> client_ = ValueOf(Dial(address_, {credentials_}, {}));
  std::shared_ptr<Link> link_;
  v1::ClientMessage trailer_;
};

TEST_F(ListenerTest, AContributionComesWhole) {
  client_->Send(trailer_, Floats::Filled(kSize, 3));
  const event::Received received = Next<event::Received>();
  EXPECT_EQ(received.message.trailer().lease(), 7);
  EXPECT_EQ(std::ranges::count(received.contribution.span(), 3), kSize);
}

TEST_F(ListenerTest, WhatWentAheadIsNotSentAgain) {
  for (const size_t begin : {kSize - 64, size_t{64}, size_t{0}}) {
    const Floats sent = Floats::Allocate(kSize);
    std::ranges::copy(RandomFloats(kSize, begin), sent.data());
    client_->SendAhead(sent, kSize - 5);
    client_->SendAhead(sent, begin);
    client_->Send(trailer_, sent);
    EXPECT_TRUE(Next<event::Received>().contribution.bytes() == sent.bytes());
  }
}

TEST_F(ListenerTest, AWaitForUnsentContributionsEndsWithThemOrWithTheStream) {
  const Floats sent = Floats::Filled(kSize, 3);
  const auto send_many = [&] {
    for (int i = 0; i < 50; ++i) client_->Send(trailer_, sent);
    client_->AwaitUnsent(0);
  };
  std::jthread sender(send_many);
  for (int i = 0; i < 50; ++i) EXPECT_EQ(Next<event::Received>().contribution.size(), kSize);
  sender.join();
  sender = std::jthread(send_many);
  const event::Received unhandled = Next<event::Received>();
  client_->Cancel();
}

TEST_F(ListenerTest, AContributionIsOnlyKnownFiniteIfItIs) {
  for (const float first : {NAN, 1.0F}) {
    const Floats sent = Floats::Filled(kSize, 1);
    sent.data()[0] = first;
    client_->Send(trailer_, sent);
    EXPECT_EQ(Next<event::Received>().known_finite, first == 1);
  }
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
    link_->Send({}, {Floats({weights.data(), [&, version](float*) { freed.Push(version); }},
                            weights.size())});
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
  EXPECT_EQ(ValueOf(FetchStatus(address_, credentials_, timeout)).state(), "well");
  events_.Close();
  EXPECT_THAT(FetchStatus(address_, credentials_, timeout).status().message(),
              HasSubstr("shutting down"));
}

TEST_F(ListenerTest, OnlyTheWholeTokenOpensAStream) {
  for (const char* token : {"", "the-token-of-the-jo", "the-token-of-the-job2"}) {
    client_->Cancel();
    client_ = ValueOf(Dial(address_, {{.token = token}}, {}));
    EXPECT_TRUE(absl::IsInvalidArgument(ClientsEnd())) << token;
  }
}

TEST_F(ListenerTest, OnlyTheSameTokenMakesCertificatesThatGetIn) {
  const Credentials server = ValueOf(CredentialsFromToken(credentials_.token));
  EXPECT_EQ(server.token, "");
  Mailbox<Event> events;
  const auto listener = ValueOf(Listen({{"127.0.0.1", 0}, server}, events));
  const auto dial = [&](const Credentials& credentials) {
    return Dial(Address{"127.0.0.1", listener->port()}.ToString(), {credentials}, {}).status();
  };
  EXPECT_OK(dial(ValueOf(CredentialsFromToken(credentials_.token))));
  Credentials stranger = ValueOf(CredentialsFromToken("the-token-of-the-jo"));
  EXPECT_THAT(dial(stranger).message(), HasSubstr("the token is wrong"));
  stranger.server_authority = server.server_authority;
  stranger.from_token = false;
  EXPECT_THAT(dial(stranger).message(), HasSubstr("it refuses --tls-cert"));
  events.Close();
}

TEST_F(ListenerTest, AStreamWithoutAHelloIsEnded) {
  Mailbox<Event> events;
  const auto listener = ValueOf(Listen({.address = {"127.0.0.1", 0}, .hello_seconds = 0}, events));
  client_ = ValueOf(Dial(Address{"127.0.0.1", listener->port()}.ToString(), {}, {}));
  EXPECT_THAT(ClientsEnd().message(), HasSubstr("no Hello"));
  events.Close();
}

}  // namespace
}  // namespace accrual

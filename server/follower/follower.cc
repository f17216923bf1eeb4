#include "server/follower/follower.h"

#include <absl/functional/overload.h>
#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

// A worker does not reconnect after this, and waits for shard 0 to end its stream with the cause.
absl::Status LeaderGivesReason() { return absl::AbortedError("shard 0 gives the reason"); }

absl::Status ShardInterrupted() {
  return absl::CancelledError("interrupted; the job goes on when this shard is back");
}

// It takes over unless the job itself has ended.
absl::Status ForStandby(const absl::Status& outcome) {
  return outcome.ok() || absl::IsAborted(outcome) ? outcome
                                                  : absl::UnavailableError(outcome.message());
}

}  // namespace

Follower::Follower(v1::Report::Offer offer, const Runtime& runtime, Takeover takeover)
    : offer_(std::move(offer)),
      runtime_(runtime),
      terms_(std::move(takeover.terms)),
      store_(runtime, offer_.index(), offer_.count()),
      standby_(offer_.index(), offer_.count(), *terms_, workers_) {
  standby_.SetLeaders(takeover.leaders);
  SetShard(std::move(takeover.shard));
}

void Follower::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) {
    if (const auto* late = std::get_if<event::Received>(&event))
      late->stream->Close(late->message.report().has_offer() ? ForStandby(*outcome_)
                                                             : LeaderGivesReason());
    return;
  }
  std::visit(absl::Overload{
                 [&](event::Received& received) {
                   if (const absl::Status fault = OnPeer(received); !fault.ok())
                     Lose(*received.stream, fault);
                 },
                 [&](event::Partial& partial) {
                   if (phase_ == Phase::kServing) shard_->StagePart(partial);
                 },
                 [&](event::Left& left) { Lose(*left.stream, left.reason); },
                 [&](event::LeaderConnected& connected) {
                   OnLeaderConnected(std::move(connected.leader));
                 },
                 [&](event::Ordered& ordered) { OnLeader(ordered.message); },
                 [&](event::LeaderLost& lost) { OnLeaderLost(lost); },
                 [&](event::Saved& saved) {
                   v1::Report report;
                   report.mutable_saved()->set_file(saved.file);
                   report.mutable_saved()->set_error(Printable(saved.status.message()));
                   Send(std::move(report));
                 },
                 [](event::Done& done) { done.then(); },
                 [&](event::Tick&) { OnTick(); },
                 [&](event::Interrupt&) { OnInterrupt(); },
                 [](event::Asked&) {},
             },
             event);
  if (!outcome_) AdvanceStandby();
}

void Follower::AdvanceStandby() {
  if (!standby_.standing().ok()) return End(standby_.standing());
  standby_.Advance();
  if (!standby_.paired() || !leader_) return;
  v1::Report report;
  *report.mutable_standby() = standby_.Describe();
  const std::string state = report.SerializeAsString();
  if (std::exchange(reported_standby_, state) != state) Send(std::move(report));
}

void Follower::OnLeaderConnected(std::shared_ptr<Connection> leader) {
  leader_ = std::move(leader);
  absl::StatusOr<v1::Holdings> holdings = store_.Holdings();
  if (!holdings.ok()) return End(holdings.status());
  v1::ClientMessage message;
  message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
  v1::Report::Offer& offer = *message.mutable_report()->mutable_offer();
  offer = offer_;
  offer.set_format(kCheckpointFormat);
  *offer.mutable_holdings() = *std::move(holdings);
  offer.set_term(standby_.term());
  const std::optional<v1::Memory> memory = shard_ ? shard_->memory() : std::nullopt;
  if (memory) *offer.mutable_memory() = *memory;
  leader_->Send(std::move(message));
  if (!memory) return;
  for (v1::Report& held : shard_->HeldReports()) Send(std::move(held));
}

void Follower::OnLeader(v1::ServerMessage& message) {
  if (message.has_leaders()) standby_.SetLeaders(message.leaders());
  if (!leader_ || !message.has_order()) return;
  const absl::Status status = OnOrder(*message.mutable_order());
  if (absl::IsDataLoss(status)) {  // It offers what else it has.
    SetShard(nullptr);
    Leave();
  } else if (absl::IsResourceExhausted(status)) {
    phase_ = Phase::kFull;
    loader_.reset();
    v1::Report report;
    report.set_tables_full(status.message());
    Send(std::move(report));
  } else if (!status.ok()) {
    End(status);
  }
}

void Follower::OnLeaderLost(const event::LeaderLost& lost) {
  const absl::Status& reason = lost.reason;
  if (reason.ok()) return End(reason);
  if (stopping_) return End(ShardInterrupted());
  if (absl::IsAborted(reason)) return End(Annotate(reason, "shard 0 stopped the job"));
  if (!IsLoss(reason)) {
    return End(Annotate(reason, lost.for_good ? "shard 0" : "shard 0 refused this server"));
  }
  if (lost.for_good) {
    return End(last_loss_.ok()
                   ? reason
                   : Annotate(reason, absl::StrCat("lost shard 0 (", last_loss_.message(), ")")));
  }
  if (std::exchange(last_loss_, reason) != reason) {
    spdlog::info("lost shard 0: {}; joining again", Printable(reason.message()));
  }
  Leave();
}

void Follower::OnInterrupt() {
  if (phase_ == Phase::kWaiting) return End(ShardInterrupted());
  stopping_ = true;
  v1::Report report;
  report.set_stopping(true);
  Send(std::move(report));
}

void Follower::OnTick() {
  const double now = runtime_.clock();
  const double lease = shard_ ? shard_->start().lease_seconds() : 0;
  for (const WorkerId id : workers_.Expired(now, lease))
    Lose(*workers_.Find(id)->stream, LeaseExpired(lease));
  standby_.OnTick(now);
}

absl::Status Follower::OnPeer(event::Received& received) {
  const v1::ClientMessage& message = received.message;
  if (standby_.Owns(received.stream.get())) return standby_.OnReport(message.report());
  const std::optional<WorkerId> id = workers_.IdOf(received.stream.get());
  if (message.has_hello() == id.has_value())
    return Violation("a stream must start with Hello, once");
  if (id) {
    if (message.has_pull()) return shard_->Pull(*id, std::move(*received.message.mutable_pull()));
    if (!received.contribution)
      return Violation("only contributions and pulls go to a shard other than 0");
    return shard_->Stage(*id, received);
  }
  const v1::Hello& hello = message.hello();
  RETURN_IF_ERROR(CheckProtocol(hello));
  if (message.report().offer().standby())
    return standby_.OnOffer(received.stream, message.report().offer());
  if (hello.incarnation() == 0) {
    return BadInput("this is shard ", offer_.index(), "; give the address of shard 0");
  }
  if (phase_ != Phase::kServing || hello.incarnation() != shard_->start().incarnation() ||
      workers_.Find(hello.worker()) != nullptr) {
    return absl::UnavailableError("the seat is of an old incarnation");
  }
  workers_.Add(hello.worker(), {.stream = received.stream});
  received.stream->Accept(staging_, Backlog(shard_->start().job()));
  v1::Report report;
  report.set_joined(hello.worker());
  Send(std::move(report));
  return absl::OkStatus();
}

// What the worker has staged stays, since an order to add it may be on its way.
void Follower::Lose(PeerStream& stream, const absl::Status& reason) {
  if (standby_.Owns(&stream)) return standby_.OnLost(reason);
  const std::optional<WorkerId> id = workers_.IdOf(&stream);
  if (!id) return stream.Close(reason);
  v1::Report report;
  report.mutable_lost()->set_worker(*id);
  report.mutable_lost()->set_code(reason.raw_code());
  report.mutable_lost()->set_reason(reason.message());
  Send(std::move(report));
  workers_.Remove(*id, LeaderGivesReason());
}

absl::Status Follower::OnOrder(v1::Order& order) {
  if (order.has_start() != (phase_ == Phase::kWaiting)) return OrderDoesNotFit();
  if (order.has_start()) return Start(std::move(*order.mutable_start()));
  if (phase_ == Phase::kServing) {
    if (order.has_forget()) workers_.Remove(order.forget(), LeaderGivesReason());
    return shard_->Execute(order);
  }
  if (!loader_) return absl::OkStatus();
  RETURN_IF_ERROR(loader_->Receive(order));
  SetShard(loader_->Take());
  if (shard_) Begin();
  return absl::OkStatus();
}

absl::Status Follower::Start(v1::Order::Start start) {
  phase_ = Phase::kLoading;
  if (start.from_memory()) {
    RETURN_IF_ERROR(shard_ ? shard_->Resume(start) : OrderDoesNotFit());
  } else {
    SetShard(nullptr);
    const bool has_file = !start.file().empty();
    ShardLoader& loader =
        loader_.emplace(std::move(start), offer_.index(), offer_.count(), runtime_);
    if (!has_file) return absl::OkStatus();
    RETURN_IF_ERROR(loader.Load(store_.files()));
    SetShard(loader.Take());
  }
  Begin();
  return absl::OkStatus();
}

void Follower::SetShard(std::unique_ptr<Shard> shard) {
  standby_.Attach(shard.get());
  shard_ = std::move(shard);
  if (shard_) shard_->Bind({&workers_, &store_, std::bind_front(&Follower::Report, this)});
}

void Follower::Begin() {
  const v1::Order::Start& start = shard_->start();
  phase_ = Phase::kServing;
  loader_.reset();
  staging_ = BufferPool(SizeOf(shard_->range()));
  store_.Enter(start.run(), start.incarnation());
  last_loss_ = absl::OkStatus();
  spdlog::info("serving {} parameters of job {}, from update {}",
               FormatCount(shard_->range().end() - shard_->range().begin()),
               Printable(start.job().name()), FormatCount(shard_->position().version()));
  v1::Report report;
  report.set_started(start.incarnation());
  Send(std::move(report));
}

// What the shard has to say between incarnations is of the last one.
void Follower::Report(v1::Report report) const {
  if (phase_ == Phase::kServing) Send(std::move(report));
}

void Follower::Send(v1::Report report) const {
  v1::ClientMessage message;
  *message.mutable_report() = std::move(report);
  if (leader_) leader_->Send(std::move(message));
}

void Follower::Leave() {
  if (leader_) std::exchange(leader_, nullptr)->Cancel();
  reported_standby_.reset();
  workers_.RemoveAll(LeaderGivesReason());
  loader_.reset();
  phase_ = Phase::kWaiting;
}

void Follower::End(const absl::Status& outcome) {
  outcome_ = outcome;
  standby_.End(ForStandby(outcome));
  Leave();
}

void Follower::Describe(v1::JobStatus& status) const {
  status.set_shard(offer_.index());
  status.set_shards(offer_.count());
  status.set_name(shard_ ? shard_->start().job().name() : offer_.job().name());
  status.set_state("waiting for shard 0");
  if (standby_.paired()) *status.add_standbys() = standby_.Describe();
  if (phase_ != Phase::kServing) return;
  status.set_state(stopping_ ? "stopping" : "following shard 0");
  status.set_incarnation(shard_->start().incarnation());
  status.set_updates(shard_->position().version());
}

}  // namespace accrual

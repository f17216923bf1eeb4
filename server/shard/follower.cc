#include "server/shard/follower.h"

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

}  // namespace

Follower::Incarnation::Incarnation(v1::Order::Start order, const v1::Report::Offer& offer,
                                   size_t table_memory)
    : start(std::move(order)),
      range(CutShards(start.job().optimizer(), start.graph(), offer.count())[offer.index()]),
      staging(SizeOf(range)),
      state(start, range, table_memory) {}

Follower::Follower(v1::Report::Offer offer, const Runtime& runtime)
    : offer_(std::move(offer)),
      runtime_(runtime),
      store_(runtime, offer_.index(), offer_.count()) {}

void Follower::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) {
    if (const auto* late = std::get_if<event::Received>(&event))
      late->stream->Close(LeaderGivesReason());
    return;
  }
  std::visit(absl::Overload{
                 [&](event::Received& received) {
                   if (const absl::Status fault = OnWorker(received); !fault.ok())
                     Lose(*received.stream, fault);
                 },
                 [&](event::Partial& partial) {
                   if (shard() != nullptr) shard()->StagePart(partial);
                 },
                 [&](event::Left& left) { Lose(*left.stream, left.reason); },
                 [&](event::LeaderConnected& connected) {
                   OnLeaderConnected(std::move(connected.leader));
                 },
                 [&](event::Ordered& ordered) {
                   if (!leader_) return;
                   const absl::Status status = OnOrder(ordered.order);
                   if (absl::IsDataLoss(status)) return Forget();  // It offers its other files.
                   if (absl::IsResourceExhausted(status)) return ReportFull(status);
                   if (!status.ok()) End(status);
                 },
                 [&](event::LeaderLost& lost) { OnLeaderLost(lost); },
                 [&](event::Saved& saved) {
                   v1::Report report;
                   report.mutable_saved()->set_file(saved.file);
                   report.mutable_saved()->set_error(Printable(saved.status.message()));
                   Send(std::move(report));
                 },
                 [](event::Done& done) { done.then(); },
                 [&](event::Tick&) {
                   const double lease = current_ ? current_->start.lease_seconds() : 0;
                   for (const WorkerId id : workers_.Expired(runtime_.clock(), lease)) {
                     Lose(*workers_.Find(id)->stream, LeaseExpired(lease));
                   }
                 },
                 [&](event::Interrupt&) { OnInterrupt(); },
                 [](event::Asked&) {},
             },
             event);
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
  leader_->Send(std::move(message));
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
  Forget();
}

void Follower::OnInterrupt() {
  if (!current_) return End(ShardInterrupted());
  stopping_ = true;
  v1::Report report;
  report.set_stopping(true);
  Send(std::move(report));
}

absl::Status Follower::OnWorker(event::Received& received) {
  const v1::ClientMessage& message = received.message;
  const std::optional<WorkerId> id = workers_.IdOf(received.stream.get());
  if (message.has_hello() == id.has_value())
    return Violation("a stream must start with Hello, once");
  if (id) {
    if (message.has_pull()) return shard()->Pull(*id, std::move(*received.message.mutable_pull()));
    if (!received.contribution)
      return Violation("only contributions and pulls go to a shard other than 0");
    return shard()->Stage(*id, received);
  }
  const v1::Hello& hello = message.hello();
  RETURN_IF_ERROR(CheckProtocol(hello));
  if (hello.incarnation() == 0) {
    return BadInput("this is shard ", offer_.index(), "; give the address of shard 0");
  }
  if (shard() == nullptr || hello.incarnation() != current_->start.incarnation() ||
      workers_.Find(hello.worker()) != nullptr) {
    return absl::UnavailableError("the seat is of an old incarnation");
  }
  workers_.Add(hello.worker(), {.stream = received.stream});
  received.stream->Accept(current_->staging, Backlog(current_->start.job()));
  v1::Report report;
  report.set_joined(hello.worker());
  Send(std::move(report));
  return absl::OkStatus();
}

// What the worker has staged stays, since an order to add it may be on its way.
void Follower::Lose(PeerStream& stream, const absl::Status& reason) {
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
  if (order.has_start() != (current_ == nullptr)) return OrderDoesNotFit();
  if (order.has_start()) {
    current_ = std::make_unique<Incarnation>(std::move(*order.mutable_start()), offer_,
                                             runtime_.table_memory);
    return current_->start.file().empty() ? absl::OkStatus() : Load();
  }
  if (shard() == nullptr) return Receive(order);
  if (order.has_forget()) workers_.Remove(order.forget(), LeaderGivesReason());
  return shard()->Execute(order);
}

absl::Status Follower::Load() {
  const std::optional<CheckpointName> name = CheckpointName::Parse(current_->start.file());
  if (!name) return OrderDoesNotFit();
  ASSIGN_OR_RETURN(Checkpoint checkpoint, store_.files().Load(*name));
  const v1::Manifest& manifest = checkpoint.manifest;
  if (manifest.run() != current_->start.run() ||
      manifest.shard().begin() != current_->range.begin() ||
      manifest.shard().end() != current_->range.end()) {
    return store_.files().SetAsideAsForeign(*name);
  }
  RETURN_IF_ERROR(current_->state.Load(std::move(checkpoint)));
  Begin();
  return absl::OkStatus();
}

// The leader then ends the job.
void Follower::ReportFull(const absl::Status& reason) {
  current_->state.tables.reset();
  v1::Report report;
  report.set_tables_full(reason.message());
  Send(std::move(report));
}

absl::Status Follower::Receive(const v1::Order& order) {
  if (!current_->state.tables) return absl::OkStatus();
  if (order.has_row_block()) {
    ASSIGN_OR_RETURN(const RowBlock block, FromCord(order.row_block()));
    return current_->state.tables->Load(block);
  }
  if (!order.has_state()) return OrderDoesNotFit();
  ChunkAssembler& assembler = current_->assembler;
  std::vector<HostBuffer>& buffers = current_->state.buffers;
  if (!assembler.started())
    assembler = ChunkAssembler(HostBuffer::Allocate(SizeOf(current_->range)));
  RETURN_IF_ERROR(assembler.Add(order.state()).status());
  if (assembler.complete()) buffers.push_back(std::exchange(assembler, {}).buffer());
  if (std::ssize(buffers) == current_->start.buffers()) Begin();
  return absl::OkStatus();
}

void Follower::Begin() {
  const v1::Order::Start& start = current_->start;
  current_->shard = std::make_unique<Shard>(
      start, current_->range, std::move(current_->state),
      Shard::Context{workers_, store_, std::bind_front(&Follower::Send, this)});
  store_.Enter(start.run(), start.incarnation());
  last_loss_ = absl::OkStatus();
  spdlog::info("serving {} parameters of job {}, from update {}",
               FormatCount(current_->range.end() - current_->range.begin()),
               Printable(start.job().name()), FormatCount(start.position().version()));
  v1::Report report;
  report.set_started(start.incarnation());
  Send(std::move(report));
}

void Follower::Send(v1::Report report) const {
  v1::ClientMessage message;
  *message.mutable_report() = std::move(report);
  if (leader_) leader_->Send(std::move(message));
}

void Follower::Forget() {
  if (leader_) std::exchange(leader_, nullptr)->Cancel();
  workers_.RemoveAll(LeaderGivesReason());
  current_.reset();
}

void Follower::End(const absl::Status& outcome) {
  outcome_ = outcome;
  Forget();
}

void Follower::Describe(v1::JobStatus& status) const {
  status.set_shard(offer_.index());
  status.set_shards(offer_.count());
  status.set_name(current_ ? current_->start.job().name() : offer_.job().name());
  status.set_state("waiting for shard 0");
  if (shard() == nullptr) return;
  status.set_state("following shard 0");
  status.set_incarnation(current_->start.incarnation());
  status.set_updates(shard()->position().version());
}

}  // namespace accrual

#include "server/follower.h"

#include <absl/functional/overload.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <span>

#include "common/status.h"
#include "common/text.h"
#include "kernels/cpu/vector_math.h"
#include "server/admission.h"
#include "server/layout.h"

namespace accrual {
namespace {

constexpr size_t kSquaresInReport = size_t{1} << 18;  // 2 MiB.

// A worker takes this as final, and waits for shard 0 to say more.
absl::Status AskShardZero() { return absl::AbortedError("shard 0 gives the reason"); }

absl::Status ShardInterrupted() {
  return absl::CancelledError("interrupted; the job goes on when this shard is back");
}

absl::Status OutOfStep() {
  return absl::InternalError("an order of shard 0 does not fit this shard");
}

}  // namespace

Follower::Share::Share(v1::Order::Start order, const v1::Report::Offer& offer)
    : start(std::move(order)),
      plan(start.job(), start.rows()),
      shard(CutShards(start.job().optimizer(), start.graph(), offer.count())[offer.index()]),
      staging(SizeOf(shard)) {}

Follower::Follower(v1::Report::Offer offer, const Surroundings& surroundings)
    : offer_(std::move(offer)),
      surroundings_(surroundings),
      keeper_(surroundings, offer_.index(), offer_.count()) {}

void Follower::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) {
    if (const auto* late = std::get_if<event::Received>(&event)) late->link->Close(AskShardZero());
    return;
  }
  std::visit(absl::Overload{
                 [&](event::Received& received) {
                   if (const absl::Status fault = OnWorker(received); !fault.ok())
                     Lose(*received.link, fault);
                 },
                 [&](event::Left& left) { Lose(*left.link, left.reason); },
                 [&](event::Linked& linked) { OnLinked(std::move(linked.leader)); },
                 [&](event::Ordered& ordered) {
                   if (!leader_) return;
                   const absl::Status status = OnOrder(ordered.order);
                   if (absl::IsDataLoss(status)) return Forget();  // It offers what is left.
                   if (!status.ok()) End(status);
                 },
                 [&](event::Unlinked& unlinked) { OnUnlinked(unlinked); },
                 [&](event::Saved& saved) {
                   v1::Report report;
                   report.mutable_saved()->set_file(saved.file);
                   report.mutable_saved()->set_error(Printable(saved.status.message()));
                   Send(std::move(report));
                 },
                 [&](event::Tick&) {
                   const double lease = share_ ? share_->start.lease_seconds() : 0;
                   for (const WorkerId id : roster_.Expired(surroundings_.clock(), lease)) {
                     Lose(*roster_.Find(id)->link, LeaseExpired(lease));
                   }
                 },
                 [&](event::Interrupt&) { OnInterrupt(); },
                 [](event::Asked&) {},
             },
             event);
}

void Follower::OnLinked(std::shared_ptr<Connection> leader) {
  leader_ = std::move(leader);
  absl::StatusOr<v1::Holdings> holdings = keeper_.Holdings();
  if (!holdings.ok()) return End(holdings.status());
  v1::ClientMessage message;
  message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
  v1::Report::Offer& offer = *message.mutable_report()->mutable_offer();
  offer = offer_;
  *offer.mutable_holdings() = *std::move(holdings);
  leader_->Send(std::move(message), {});
}

void Follower::OnUnlinked(const event::Unlinked& unlinked) {
  const absl::Status& reason = unlinked.reason;
  if (reason.ok()) return End(reason);
  if (stopping_) return End(ShardInterrupted());
  if (absl::IsAborted(reason)) return End(Annotate(reason, "shard 0 stopped the job"));
  if (!IsLoss(reason)) {
    return End(Annotate(reason, unlinked.for_good ? "shard 0" : "shard 0 refused this server"));
  }
  if (unlinked.for_good) {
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
  if (!share_) return End(ShardInterrupted());
  stopping_ = true;
  v1::Report report;
  report.set_stopping(true);
  Send(std::move(report));
}

absl::Status Follower::OnWorker(event::Received& received) {
  const v1::ClientMessage& message = received.message;
  const std::optional<WorkerId> id = roster_.IdOf(received.link.get());
  if (message.has_hello() == id.has_value())
    return Violation("a stream must start with Hello, once");
  v1::Report report;
  if (id) {
    const std::pair key(*id, message.trailer().lease());
    const Floats& part = received.contribution;
    if (!part) return Violation("only contributions go to a shard other than 0");
    if (!share_->staged.emplace(key, part).second) return Violation("it answered a lease twice");
    report.mutable_staged()->set_worker(key.first);
    report.mutable_staged()->set_lease(key.second);
    report.mutable_staged()->set_non_finite(!received.known_finite &&
                                            !AllFinite(part.data(), part.size()));
  } else {
    const v1::Hello& hello = message.hello();
    RETURN_IF_ERROR(CheckProtocol(hello));
    if (hello.incarnation() == 0) {
      return BadInput("this is shard ", offer_.index(), "; give the address of shard 0");
    }
    if (!share_ || hello.incarnation() != share_->start.incarnation() ||
        roster_.Find(hello.worker()) != nullptr) {
      return absl::UnavailableError("the seat is of an old incarnation");
    }
    roster_.Add(hello.worker(), {.link = received.link});
    received.link->Accept(share_->staging, Backlog(share_->start.job()));
    report.set_joined(hello.worker());
  }
  Send(std::move(report));
  return absl::OkStatus();
}

// What the worker has staged stays, since an order to add it may be on its way.
void Follower::Lose(Link& link, const absl::Status& reason) {
  const std::optional<WorkerId> id = roster_.IdOf(&link);
  if (!id) return link.Close(reason);
  v1::Report report;
  report.mutable_lost()->set_worker(*id);
  report.mutable_lost()->set_code(reason.raw_code());
  report.mutable_lost()->set_reason(reason.message());
  Send(std::move(report));
  roster_.Remove(*id, AskShardZero());
}

absl::Status Follower::OnOrder(v1::Order& order) {
  if (order.has_start()) {
    share_ = std::make_unique<Share>(std::move(*order.mutable_start()), offer_);
    return share_->start.file().empty() ? absl::OkStatus() : Load(*share_);
  }
  if (!share_) return OutOfStep();
  Share& share = *share_;
  if (!share.accrual) return order.has_state() ? Receive(share, order.state()) : OutOfStep();
  return share.diverged ? absl::OkStatus() : CarryOut(order, share, *share.accrual);
}

absl::Status Follower::Load(Share& share) {
  const std::optional<CheckpointName> name = CheckpointName::Parse(share.start.file());
  if (!name) return OutOfStep();
  ASSIGN_OR_RETURN(Checkpoint checkpoint, keeper_.store().Load(*name));
  const v1::Manifest& manifest = checkpoint.manifest;
  if (manifest.run() != share.start.run() || manifest.shard().begin() != share.shard.begin() ||
      manifest.shard().end() != share.shard.end()) {
    return keeper_.store().SetAsideAsForeign(*name);
  }
  Begin(share, std::move(checkpoint.buffers));
  return absl::OkStatus();
}

absl::Status Follower::Receive(Share& share, const v1::Chunk& chunk) {
  if (!share.assembler.started()) {
    share.assembler = ChunkAssembler(Floats::Allocate(SizeOf(share.shard)));
  }
  RETURN_IF_ERROR(share.assembler.Add(chunk).status());
  if (share.assembler.complete())
    share.buffers.push_back(std::exchange(share.assembler, {}).buffer());
  if (std::ssize(share.buffers) == share.start.buffers()) Begin(share, std::move(share.buffers));
  return absl::OkStatus();
}

void Follower::Begin(Share& share, std::vector<Floats> buffers) {
  const v1::Order::Start& start = share.start;
  share.accrual.emplace(share.plan, start.graph(), share.shard, start.position(),
                        std::move(buffers));
  keeper_.Enter(start.run(), start.incarnation());
  last_loss_ = absl::OkStatus();
  spdlog::info("serving {} parameters of job {}, from update {}",
               FormatCount(share.shard.end() - share.shard.begin()), Printable(start.job().name()),
               FormatCount(start.position().version()));
  v1::Report report;
  report.set_started(start.incarnation());
  Send(std::move(report));
}

absl::Status Follower::CarryOut(const v1::Order& order, Share& share, Accrual& accrual) {
  const Snapshot served = accrual.served();
  switch (order.kind_case()) {
    case v1::Order::kServe:
      if (order.serve().version() != served.version) return OutOfStep();
      if (const Roster::Peer* peer = roster_.Find(order.serve().worker())) {
        const Codec codec = order.serve().uncompressed()
                                ? Codec()
                                : PullCodec(share.start.job().training(), order.serve().whole());
        peer->link->Send({}, {served.weights, codec.On(share.shard)});
      }
      break;
    case v1::Order::kSettle: {
      const v1::Order::Settle& settle = order.settle();
      auto staged = share.staged.extract({settle.worker(), settle.lease()});
      if (!staged || accrual.update_due()) return OutOfStep();
      if (!settle.add()) break;
      accrual.Add(Contribution::Of(settle, std::move(staged.mapped())));
      Update(share, accrual, std::nullopt);
      break;
    }
    case v1::Order::kNorm:
      if (!accrual.update_due()) return OutOfStep();
      Update(share, accrual, order.norm());
      break;
    case v1::Order::kPin:
      accrual.Pin(order.pin());
      break;
    case v1::Order::kGather:
      if (order.gather() != served.version) return OutOfStep();
      ForEachChunk(served.weights, [&](v1::Chunk chunk) {
        v1::Report report;
        *report.mutable_weights() = std::move(chunk);
        Send(std::move(report));
      });
      break;
    case v1::Order::kSave:
      if (order.save() != accrual.position().version()) return OutOfStep();
      Save(share, accrual);
      break;
    case v1::Order::kPrune:
      keeper_.Prune(order.prune());
      break;
    case v1::Order::kForget:
      roster_.Remove(order.forget(), AskShardZero());
      std::erase_if(share.staged,
                    [&](const auto& entry) { return entry.first.first == order.forget(); });
      break;
    default:
      return OutOfStep();
  }
  return absl::OkStatus();
}

// Runs the due updates, up to one that needs a norm other than `norm`.
void Follower::Update(Share& share, Accrual& accrual, std::optional<double> norm) {
  v1::Report report;
  while (accrual.update_due() && (norm || !accrual.clips())) {
    const absl::Status status = accrual.Update(std::exchange(norm, std::nullopt).value_or(0));
    if (status.ok()) continue;
    share.diverged = true;
    report.set_diverged(status.message());
    return Send(std::move(report));
  }
  if (!accrual.update_due()) return;
  const std::vector<double> squares = accrual.Squares();
  for (size_t i = 0; i < squares.size(); i += kSquaresInReport) {
    const auto part = std::span(squares).subspan(i, std::min(kSquaresInReport, squares.size() - i));
    report.mutable_squares()->mutable_sums()->Assign(part.begin(), part.end());
    Send(report);
  }
}

void Follower::Save(const Share& share, const Accrual& accrual) const {
  Checkpoint checkpoint{{}, accrual.CopyBuffers()};
  checkpoint.manifest.set_run(share.start.run());
  checkpoint.manifest.set_incarnation(share.start.incarnation());
  *checkpoint.manifest.mutable_shard() = share.shard;
  *checkpoint.manifest.mutable_position() = accrual.position();
  keeper_.Save(std::move(checkpoint));
}

void Follower::Send(v1::Report report) const {
  v1::ClientMessage message;
  *message.mutable_report() = std::move(report);
  if (leader_) leader_->Send(std::move(message), {});
}

void Follower::Forget() {
  if (leader_) std::exchange(leader_, nullptr)->Cancel();
  roster_.RemoveAll(AskShardZero());
  share_.reset();
}

void Follower::End(const absl::Status& outcome) {
  outcome_ = outcome;
  Forget();
}

void Follower::Describe(v1::JobStatus& status) const {
  status.set_shard(offer_.index());
  status.set_shards(offer_.count());
  status.set_name(share_ ? share_->start.job().name() : offer_.job().name());
  status.set_state("waiting for shard 0");
  if (!share_) return;
  const Share& share = *share_;
  if (!share.accrual) return;
  status.set_state("following shard 0");
  status.set_incarnation(share.start.incarnation());
  status.set_updates(share.accrual->position().version());
}

}  // namespace accrual

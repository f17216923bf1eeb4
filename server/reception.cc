#include "server/reception.h"

#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/job.h"
#include "common/status.h"
#include "common/text.h"
#include "server/admission.h"
#include "server/layout.h"
#include "server/registration.h"

namespace accrual {
namespace {

constexpr size_t kMaxNameBytes = 200;
constexpr size_t kMaxReasonBytes = 2000;

absl::Status LostState() {
  return Violation(
      "it has worked on a run that this server does not hold, so the server has lost its state or "
      "serves another job; restart the server on that run's --out folder, or restart the worker");
}

}  // namespace

absl::StatusOr<WorkerId> Reception::Welcome(const std::shared_ptr<Link>& link,
                                            const v1::Hello& hello) {
  const WorkerId id = next_id_++;
  context_.roster.Add(
      id,
      {.link = link, .name = Printable(hello.name().substr(0, kMaxNameBytes)), .run = hello.run()});
  RETURN_IF_ERROR(CheckProtocol(hello));
  RETURN_IF_ERROR(CheckKind(context_.job, hello));
  v1::ServerMessage message;
  *message.mutable_welcome()->mutable_job() = context_.job;
  if (!IsExternal(context_.job)) *message.mutable_welcome()->mutable_graph() = context_.graph;
  message.mutable_welcome()->set_lease_seconds(context_.lease_seconds);
  message.mutable_welcome()->set_preprocessing_version(context_.preprocessing_version);
  link->Send(std::move(message), {});
  return id;
}

absl::Status Reception::OnMessage(WorkerId id, event::Received& received) {
  const v1::ClientMessage& message = received.message;
  Roster::Peer& peer = *context_.roster.Find(id);
  if (context_.origin && peer.run != 0) return LostState();
  if (message.has_ready()) RETURN_IF_ERROR(OnReady(id, peer, message.ready()));
  if (message.has_trailer() && peer.asked) {
    if (!received.contribution) return Violation("it was asked for its weights, and sent none");
    if (!received.known_finite)
      return BadInput("its initial weights hold NaN or infinity; mend them");
    peer.initial_weights = std::move(received.contribution);
  } else if (message.has_trailer()) {
    if (training_ == nullptr) return Violation("it answered a lease of an old incarnation");
    context_.hangs.OnAnswer(id, message.trailer());
    RETURN_IF_ERROR(training_->OnTrailer(id, received));
  }
  if (message.has_stall()) context_.hangs.OnStall(id, message.stall());
  if (message.failure().empty()) return absl::OkStatus();
  const std::string reason = Printable(message.failure().substr(0, kMaxReasonBytes));
  if (training_ != nullptr) training_->OnFailure(id, reason);
  return absl::UnavailableError("it failed: " + reason);
}

absl::Status Reception::OnReady(WorkerId id, Roster::Peer& peer, const v1::Ready& ready) {
  if (peer.ready) return Violation("Ready came twice");
  RETURN_IF_ERROR(CheckReady(context_.job, ready));
  if (IsExternal(context_.job)) {
    ASSIGN_OR_RETURN(peer.graph, LayOut(ready));
    // A run that goes on from another may train other parts of its model.
    if (context_.origin && context_.origin->manifest.has_graph()) {
      RETURN_IF_ERROR(CheckSameTensors(peer.graph, context_.origin->manifest.graph(),
                                       /*compare_frozen=*/false));
    }
  }
  peer.ready = ready;
  return training_ != nullptr ? Seat(id, peer) : absl::OkStatus();
}

absl::Status Reception::Check(const Roster::Peer& peer, Training& training) const {
  if (peer.run != 0 && peer.run != training.run()) return LostState();
  if (IsExternal(context_.job))
    RETURN_IF_ERROR(CheckSameTensors(peer.graph, context_.graph, /*compare_frozen=*/true));
  return Admit(context_.job, peer.ready.value_or(v1::Ready()), training.recorder().record());
}

absl::Status Reception::Seat(WorkerId id, Roster::Peer& peer) {
  RETURN_IF_ERROR(Check(peer, *training_));
  v1::ServerMessage message;
  v1::Seat& seat = *message.mutable_seat();
  seat.set_run(training_->run());
  seat.set_incarnation(training_->incarnation());
  seat.set_worker(id);
  if (IsExternal(context_.job)) *seat.mutable_graph() = context_.graph;
  seat.mutable_shards()->Assign(context_.shards.begin(), context_.shards.end());
  for (const auto& [index, member] : context_.followers.members()) {
    seat.mutable_shards(index)->set_address(member.offer.address());
  }
  peer.link->Accept(staging_, Backlog(context_.job));
  peer.link->Send(std::move(message), {});
  CountStream(id, peer);
  return absl::OkStatus();
}

void Reception::OnJoined(int shard, WorkerId id) {
  Roster::Peer* peer = context_.roster.Find(id);
  if (peer != nullptr && peer->streams > 0) return CountStream(id, *peer);
  v1::Order order;
  order.set_forget(id);
  context_.followers.Order(shard, order);
}

void Reception::CountStream(WorkerId id, Roster::Peer& peer) {
  if (++peer.streams != context_.followers.shards() || !peer.ready) return;
  spdlog::info("{} joined with {} lane(s): {}", context_.roster.NameOf(id), peer.ready->lanes(),
               Printable(absl::StrJoin(peer.ready->platforms(), "; ")));
  training_->AddWorker(id, peer.ready->lanes());
  if (training_->workers() == context_.job.training().slots() + 1) {
    spdlog::warn(
        "there are more workers than the {} slot(s), so some will idle; a job with more "
        "training.slots would use them",
        context_.job.training().slots());
  }
}

void Reception::Drop(WorkerId id, absl::Status reason) {
  const Roster::Peer* peer = context_.roster.Find(id);
  if (peer == nullptr) return;
  reason.Update(context_.hangs.OnLeft(id));
  if (reason.ok()) {
    spdlog::info("{} left{}", context_.roster.NameOf(id),
                 peer->ready ? "" : " before it was ready");
  } else {
    spdlog::warn("{} was {}: {}", context_.roster.NameOf(id),
                 IsLoss(reason) ? "dropped" : "refused", Printable(reason.message()));
  }
  if (training_ != nullptr) training_->RemoveWorker(id, reason);
  context_.roster.Remove(id,
                         reason.ok() ? absl::UnavailableError("a shard lost this worker") : reason);
}

Roster::Peer* Reception::Founder() {
  auto& peers = context_.roster.peers();
  auto found = std::ranges::find_if(peers, [](const auto& entry) { return entry.second.asked; });
  if (found != peers.end()) return found->second.initial_weights ? &found->second : nullptr;
  found =
      std::ranges::find_if(peers, [](const auto& entry) { return entry.second.ready.has_value(); });
  if (found == peers.end()) return nullptr;
  Roster::Peer& first = found->second;
  if (!context_.origin || !context_.origin->buffers.empty()) return &first;
  first.asked = true;
  first.link->Accept(FloatPool(first.graph.size()), Backlog(context_.job));
  v1::ServerMessage message;
  *message.mutable_wants_weights() = first.graph;
  first.link->Send(std::move(message), {});
  return nullptr;
}

bool Reception::AnyFits(Training& training) {
  return ForEachReady([&](WorkerId, Roster::Peer& peer) { return Check(peer, training); });
}

void Reception::Open(Training& training) {
  training_ = &training;
  staging_ = FloatPool(SizeOf(context_.shards.front()));
  ForEachReady([&](WorkerId id, Roster::Peer& peer) { return Seat(id, peer); });
}

void Reception::Close(const absl::Status& reason) {
  if (training_ != nullptr) context_.roster.RemoveAll(reason);
  context_.hangs.Clear();
  training_ = nullptr;
  staging_ = FloatPool(0);
}

bool Reception::ForEachReady(absl::FunctionRef<absl::Status(WorkerId, Roster::Peer&)> step) {
  std::vector<Training::Fault> refused;
  bool any = false;
  for (auto& [id, peer] : context_.roster.peers()) {
    if (!peer.ready) continue;
    const absl::Status fault = step(id, peer);
    if (!fault.ok()) refused.emplace_back(id, fault);
    any |= fault.ok();
  }
  for (const auto& [id, fault] : refused) Drop(id, fault);
  return any;
}

}  // namespace accrual

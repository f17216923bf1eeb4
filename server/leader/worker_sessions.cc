#include "server/leader/worker_sessions.h"

#include <absl/strings/cord.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "common/job/job.h"
#include "common/tensor/chunks.h"
#include "common/tensor/safetensors.h"
#include "server/checkpoint/constants.h"
#include "server/leader/external_model.h"
#include "server/leader/external_tables.h"
#include "server/leader/join_checks.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

constexpr size_t kMaxNameBytes = 200;
constexpr size_t kMaxReasonBytes = 2000;

// Returns the reason with which to end the stream.
absl::Status SendBarred(PeerStream& stream) {
  v1::ServerMessage message;
  message.set_barred(true);
  stream.Send(std::move(message), {});
  return Violation("an audit found that it computes wrong numbers; check its hardware and drivers");
}

}  // namespace

absl::StatusOr<WorkerId> WorkerSessions::Welcome(const std::shared_ptr<PeerStream>& stream,
                                                 const v1::Hello& hello) {
  const WorkerId id = next_id_++;
  context_.workers.Add(id, {.stream = stream,
                            .name = Printable(hello.name().substr(0, kMaxNameBytes)),
                            .run = hello.run(),
                            .process = hello.process(),
                            .host = hello.host().empty() ? 0 : Checksum(hello.host())});
  RETURN_IF_ERROR(CheckProtocol(hello));
  if (context_.faults.Bars(hello.process())) return SendBarred(*stream);
  RETURN_IF_ERROR(CheckKind(context_.job, hello));
  RETURN_IF_ERROR(CheckScript(context_.job, hello.script()));
  v1::ServerMessage message;
  *message.mutable_welcome()->mutable_job() = context_.job;
  if (!IsExternal(context_.job) && !FollowsColumns(context_.job))
    *message.mutable_welcome()->mutable_graph() = context_.graph;
  if (!InputsOfColumns(context_.preprocessing).empty())
    *message.mutable_welcome()->mutable_trained_with() = context_.preprocessing;
  message.mutable_welcome()->set_lease_seconds(context_.lease_seconds);
  message.mutable_welcome()->set_preprocessing_version(context_.preprocessing.version());
  message.mutable_welcome()->set_runs_scripts(true);
  stream->Send(std::move(message), {});
  return id;
}

absl::Status WorkerSessions::OnMessage(WorkerId id, event::Received& received) {
  const v1::ClientMessage& message = received.message;
  WorkerTable::Peer& peer = *context_.workers.Find(id);
  if (context_.start_from && peer.run != 0) return LostState();
  if (message.has_ready()) RETURN_IF_ERROR(OnReady(id, peer, message.ready()));
  if (!message.constants().empty()) {
    const size_t size = peer.asked ? ConstantsSize(peer.graph) + InitialRowsSize(peer.graph) : 0;
    if (peer.initial_constants.size() + message.constants().size() > size)
      return Violation("it sent constants that it was not asked for");
    peer.initial_constants.reserve(size);
    peer.initial_constants += message.constants();
  }
  if (!message.written_constants().empty()) RETURN_IF_ERROR(OnWrittenConstants(message));
  if (message.has_trailer() && peer.asked) {
    if (!HoldsConstants(peer.initial_constants, peer.graph))
      return Violation("its constants do not have the hashes that it gave");
    RETURN_IF_ERROR(CheckInitialRows(
        std::string_view(peer.initial_constants).substr(ConstantsSize(peer.graph)), peer.graph));
    if (!received.contribution) return Violation("it was asked for its weights, and sent none");
    if (!received.known_finite)
      return BadInput("its initial weights hold NaN or infinity; mend them");
    peer.initial_weights = std::move(received.contribution);
  } else if (message.has_trailer()) {
    if (rounds_ == nullptr) return Violation("it answered a lease of an old incarnation");
    context_.hangs.OnAnswer(id, message.trailer());
    RETURN_IF_ERROR(rounds_->OnTrailer(id, received));
  }
  if (message.has_pull()) {
    if (rounds_ == nullptr || peer.streams == 0) return Violation("it pulled before it had a seat");
    RETURN_IF_ERROR(rounds_->OnPull(id, std::move(*received.message.mutable_pull())));
  }
  if (message.silent()) return LeaseExpired(context_.lease_seconds);
  if (message.has_stall()) context_.hangs.OnStall(id, message.stall());
  if (message.failure().empty()) return absl::OkStatus();
  const std::string reason = Printable(message.failure().substr(0, kMaxReasonBytes));
  if (rounds_ != nullptr) rounds_->OnFailure(id, reason);
  return absl::UnavailableError("it failed: " + reason);
}

absl::Status WorkerSessions::OnWrittenConstants(const v1::ClientMessage& message) {
  const std::set<std::string> names(message.written_constants().begin(),
                                    message.written_constants().end());
  const auto known = std::ranges::count_if(context_.graph.constants(), [&](const auto& tensor) {
    return names.contains(tensor.name());
  });
  if (rounds_ == nullptr || known != std::ssize(names))
    return Violation("it wrote to a constant that the model does not have");
  rounds_->OnWrittenConstants(names);
  return absl::OkStatus();
}

absl::Status WorkerSessions::OnReady(WorkerId id, WorkerTable::Peer& peer, const v1::Ready& ready) {
  if (peer.ready) return Violation("Ready came twice");
  RETURN_IF_ERROR(CheckReady(context_.job, ready));
  // Otherwise the run's own layout decides, which is known once the worker is to be seated.
  if (IsExternal(context_.job) && context_.start_from) {
    const v1::Manifest& other = context_.start_from->manifest;
    RETURN_IF_ERROR(
        LayOutModel(peer, ready, other.has_graph() ? &other.graph() : nullptr, /*same_run=*/false));
  }
  peer.ready = ready;
  return rounds_ != nullptr ? Seat(id, peer) : absl::OkStatus();
}

// A run that goes on from another may train other parts of its model, and by other rules.
absl::Status WorkerSessions::LayOutModel(WorkerTable::Peer& peer, const v1::Ready& ready,
                                         const v1::Graph* stored, bool same_run) {
  ASSIGN_OR_RETURN(WorkerLayout layout, LayOutWorker(ready, context_.job, stored));
  if (stored != nullptr) {
    RETURN_IF_ERROR(CheckWorkerTables(layout.graph, *stored, /*compare_settings=*/same_run));
    RETURN_IF_ERROR(CheckSameTensors(layout.graph, *stored, /*compare_frozen=*/same_run));
  }
  for (const std::string& note : layout.notes) {
    if (logged_notes_.insert(note).second) spdlog::warn("{}", note);
  }
  peer.graph = std::move(layout.graph);
  return absl::OkStatus();
}

absl::Status WorkerSessions::Check(WorkerTable::Peer& peer, RoundLoop& rounds) {
  if (peer.run != 0 && peer.run != rounds.run()) return LostState();
  const v1::Ready ready = peer.ready.value_or(v1::Ready());
  if (IsExternal(context_.job))
    RETURN_IF_ERROR(LayOutModel(peer, ready, &context_.graph, /*same_run=*/true));
  return Admit(context_.job, ready, rounds.writer().record());
}

absl::Status WorkerSessions::Seat(WorkerId id, WorkerTable::Peer& peer) {
  RETURN_IF_ERROR(Check(peer, *rounds_));
  v1::ServerMessage message;
  v1::Seat& seat = *message.mutable_seat();
  seat.set_run(rounds_->run());
  seat.set_incarnation(rounds_->incarnation());
  seat.set_worker(id);
  if (IsExternal(context_.job)) *seat.mutable_graph() = context_.graph;
  seat.mutable_shards()->Assign(context_.shards.begin(), context_.shards.end());
  for (const auto& [index, member] : context_.followers.members()) {
    seat.mutable_shards(index)->set_address(member.offer.address());
  }
  SendConstants(peer);
  peer.stream->Accept(staging_, Backlog(context_.job));
  peer.stream->Send(std::move(message), {});
  CountStream(id, peer);
  return absl::OkStatus();
}

// Those of which it has other values.
void WorkerSessions::SendConstants(const WorkerTable::Peer& peer) const {
  constexpr size_t kPieceBytes = kChunkElements * sizeof(float);
  std::map<std::string, std::string> hashes;
  for (const v1::Parameter& own : peer.graph.constants())
    hashes[own.name()] = own.content().sha256();
  for (const v1::Parameter& constant : context_.graph.constants()) {
    if (hashes[constant.name()] == constant.content().sha256()) continue;
    const std::string_view bytes = BytesOf(constant, context_.constants.view);
    for (size_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
      v1::ServerMessage message;
      message.mutable_constant()->set_name(constant.name());
      message.mutable_constant()->set_data(absl::MakeCordFromExternal(
          bytes.substr(offset, kPieceBytes), [keep_alive = context_.constants] {}));
      peer.stream->Send(std::move(message), {});
    }
  }
}

void WorkerSessions::OnJoined(int shard, WorkerId id) {
  WorkerTable::Peer* peer = context_.workers.Find(id);
  if (peer != nullptr && peer->streams > 0) return CountStream(id, *peer);
  v1::Order order;
  order.set_forget(id);
  context_.followers.Order(shard, order);
}

void WorkerSessions::CountStream(WorkerId id, WorkerTable::Peer& peer) {
  if (++peer.streams != context_.followers.shards() || !peer.ready) return;
  spdlog::info("{} joined with {} lane(s): {}", context_.workers.NameOf(id), peer.ready->lanes(),
               Printable(absl::StrJoin(peer.ready->platforms(), "; ")));
  rounds_->AddWorker(id, peer.ready->lanes());
  if (rounds_->workers() == context_.job.training().slots() + 1) {
    spdlog::warn(
        "there are more workers than the {} slot(s), so some will idle; a job with more "
        "training.slots would use them",
        context_.job.training().slots());
  }
}

void WorkerSessions::Drop(WorkerId id, absl::Status reason) {
  const WorkerTable::Peer* peer = context_.workers.Find(id);
  if (peer == nullptr) return;
  reason.Update(context_.hangs.OnLeft(id));
  if (reason.ok()) {
    spdlog::info("{} left{}", context_.workers.NameOf(id),
                 peer->ready ? "" : " before it was ready");
  } else {
    spdlog::warn("{} was {}: {}", context_.workers.NameOf(id),
                 IsLoss(reason) ? "dropped" : "refused", Printable(reason.message()));
  }
  if (rounds_ != nullptr) rounds_->RemoveWorker(id, reason);
  context_.workers.Remove(
      id, reason.ok() ? absl::UnavailableError("a shard lost this worker") : reason);
}

void WorkerSessions::Bar(const Auditor::Identity& faulty) {
  std::vector<WorkerId> ids;
  for (const auto& [id, peer] : context_.workers.peers()) {
    if (id == faulty.id || (peer.process != 0 && peer.process == faulty.process)) ids.push_back(id);
  }
  for (const WorkerId id : ids) Drop(id, SendBarred(*context_.workers.Find(id)->stream));
}

WorkerTable::Peer* WorkerSessions::FirstWorker() {
  auto& peers = context_.workers.peers();
  auto found = std::ranges::find_if(peers, [](const auto& entry) { return entry.second.asked; });
  if (found != peers.end()) return found->second.initial_weights ? &found->second : nullptr;
  found =
      std::ranges::find_if(peers, [](const auto& entry) { return entry.second.ready.has_value(); });
  if (found == peers.end()) return nullptr;
  WorkerTable::Peer& first = found->second;
  if (!IsExternal(context_.job) || !context_.start_from || !context_.start_from->buffers.empty())
    return &first;
  first.asked = true;
  first.stream->Accept(BufferPool(first.graph.size()), Backlog(context_.job));
  v1::ServerMessage message;
  *message.mutable_wants_weights() = first.graph;
  first.stream->Send(std::move(message), {});
  return nullptr;
}

bool WorkerSessions::AnyFits(RoundLoop& rounds) {
  return ForEachReady([&](WorkerId, WorkerTable::Peer& peer) { return Check(peer, rounds); });
}

void WorkerSessions::Open(RoundLoop& rounds) {
  rounds_ = &rounds;
  staging_ = BufferPool(SizeOf(context_.shards.front()));
  ForEachReady([&](WorkerId id, WorkerTable::Peer& peer) { return Seat(id, peer); });
}

void WorkerSessions::Close(const absl::Status& reason) {
  if (rounds_ != nullptr) context_.workers.RemoveAll(reason);
  context_.hangs.Clear();
  rounds_ = nullptr;
  staging_ = BufferPool(0);
}

bool WorkerSessions::ForEachReady(
    absl::FunctionRef<absl::Status(WorkerId, WorkerTable::Peer&)> step) {
  std::vector<RoundLoop::Fault> refused;
  bool any = false;
  for (auto& [id, peer] : context_.workers.peers()) {
    if (!peer.ready) continue;
    const absl::Status fault = step(id, peer);
    if (!fault.ok()) refused.emplace_back(id, fault);
    any |= fault.ok();
  }
  for (const auto& [id, fault] : refused) Drop(id, fault);
  return any;
}

}  // namespace accrual

#include "server/coordinator.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "common/device_memory.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace accrual {
namespace {

constexpr size_t kMaxNameBytes = 200;

absl::Status Violation(std::string_view what) { return absl::FailedPreconditionError(what); }

absl::Status ForWorkers(const absl::Status& outcome) {
  return outcome.ok() ? outcome : absl::AbortedError(outcome.message());
}

int64_t BytesOf(const Floats& floats) { return static_cast<int64_t>(floats.span().size_bytes()); }

}  // namespace

Coordinator::Training::Training(Coordinator& coordinator, const v1::Ready& first)
    : validation_rows(first.validation().rows()),
      plan(coordinator.job_, first.train().rows()),
      scheduler(plan, validation_rows),
      accrual(plan, coordinator.graph_, std::move(coordinator.initial_weights_)),
      recorder(coordinator.folder_, coordinator.graph_, plan, accrual, coordinator.options_.clock,
               coordinator.options_.on_progress) {}

Coordinator::Coordinator(const v1::Job& job, const v1::Graph& graph, Floats weights,
                         const RunFolder& folder, CoordinatorOptions options)
    : job_(job),
      graph_(graph),
      initial_weights_(std::move(weights)),
      folder_(folder),
      options_(std::move(options)),
      admission_(job) {}

void Coordinator::Handle(Event event) {
  if (outcome_) {
    if (event.link) event.link->Close(ForWorkers(*outcome_));
    return;
  }
  switch (event.kind) {
    case Event::Kind::kInterrupt:
      return End(absl::CancelledError("interrupted; the same command trains again from the start"));
    case Event::Kind::kLeft:
      Drop(event.link.get(), absl::OkStatus());
      break;
    case Event::Kind::kMessage:
      if (const absl::Status fault = OnMessage(event); !fault.ok()) {
        event.link->Close(fault);
        Drop(event.link.get(), fault);
      }
      break;
  }
  if (outcome_ || !run_) return;
  if (const absl::Status status = Advance(); !status.ok() || run_->scheduler.finished())
    End(status);
}

absl::Status Coordinator::Run(Mailbox<Event>& events, std::chrono::seconds linger) {
  while (!outcome_) Handle(events.Pop().value_or(Event{.kind = Event::Kind::kInterrupt}));
  const absl::Status outcome = *outcome_;
  const auto until = std::chrono::steady_clock::now() +
                     (absl::IsCancelled(outcome) ? std::chrono::seconds(0) : linger);
  while (std::optional<Event> late = events.PopUntil(until)) {
    if (late->kind == Event::Kind::kInterrupt) break;
    Handle(*std::move(late));
  }
  return outcome;
}

absl::Status Coordinator::OnMessage(Event& event) {
  const v1::WorkerMessage& message = event.message;
  if (message.has_hello() == ids_.contains(event.link.get())) {
    return Violation("a stream must start with Hello, once");
  }
  if (message.has_hello()) {
    Welcome(event.link, message.hello().name());
    if (message.hello().protocol_version() != v1::PROTOCOL_VERSION) {
      return BadInput("it speaks protocol ", message.hello().protocol_version(),
                      ", and the server protocol ", v1::PROTOCOL_VERSION, "; run accrual ",
                      kRelease, " on both");
    }
  }
  const WorkerId id = ids_.at(event.link.get());
  if (message.has_ready()) RETURN_IF_ERROR(OnReady(id, message.ready()));
  if (!message.has_trailer()) return absl::OkStatus();
  return OnTrailer(id, message.trailer(), std::move(event.contribution));
}

void Coordinator::Welcome(const std::shared_ptr<Link>& link, const std::string& name) {
  const WorkerId id = next_id_++;
  ids_[link.get()] = id;
  peers_[id] = {link,
                absl::StrCat("worker ", id, " (", Printable(name.substr(0, kMaxNameBytes)), ")")};
  v1::ServerMessage message;
  v1::Welcome& welcome = *message.mutable_welcome();
  *welcome.mutable_job() = job_;
  *welcome.mutable_graph() = graph_;
  welcome.mutable_shard()->set_count(1);
  welcome.mutable_shard()->set_end(graph_.size());
  link->Send(std::move(message), {});
}

absl::Status Coordinator::OnReady(WorkerId id, const v1::Ready& ready) {
  Peer& peer = peers_.at(id);
  if (peer.lanes > 0) return Violation("Ready came twice");
  RETURN_IF_ERROR(admission_.Admit(ready));
  peer.lanes = ready.lanes();
  spdlog::info("{} joined with {} lane(s): {}", peer.name, peer.lanes,
               Printable(absl::StrJoin(ready.platforms(), "; ")));
  if (!run_) run_ = std::make_unique<Training>(*this, ready);
  facts_.data_fingerprint =
      RandomBits(ready.train().fingerprint(), ready.validation().fingerprint());
  run_->scheduler.AddWorker(id, peer.lanes);
  facts_.workers = std::max(facts_.workers, ReadyWorkers());
  if (ReadyWorkers() == job_.training().slots() + 1) {
    spdlog::warn(
        "there are more workers than the {} slot(s), so some will idle; a job with more "
        "training.slots would use them",
        job_.training().slots());
  }
  return absl::OkStatus();
}

absl::Status Coordinator::OnTrailer(WorkerId id, const v1::Trailer& trailer, Floats contribution) {
  const Grant* held = run_ ? run_->scheduler.Find(id, trailer.lease()) : nullptr;
  if (held == nullptr) return Violation("its trailer is for a lease that it does not hold");
  const Grant grant = *held;
  facts_.bytes_pushed += BytesOf(contribution);
  AddDeviceMemory(trailer.device_memory(), facts_.device_memory);

  if (trailer.non_finite() || !std::isfinite(trailer.loss() + trailer.correct())) {
    if (run_->scheduler.Retry(grant.id)) {
      spdlog::warn("{} computed NaN or infinity; trying once more", peers_.at(id).name);
    } else {
      End(Diverged(grant, "the loss or its gradient is NaN or infinite"));
    }
    return absl::OkStatus();
  }
  if (static_cast<bool>(contribution) != (grant.kind == v1::Lease::TRAIN)) {
    return Violation("a training lease needs a contribution, and a validation takes none");
  }
  const absl::Status status =
      Accept(grant, {trailer.loss(), trailer.correct()}, std::move(contribution));
  if (!status.ok()) End(status);
  return absl::OkStatus();
}

absl::Status Coordinator::Accept(const Grant& grant, const LossTotals& totals,
                                 Floats contribution) {
  auto& [validation_rows, plan, scheduler, accrual, recorder] = *run_;
  const int64_t epoch = scheduler.epochs_trained();
  scheduler.Complete(grant.id);
  if (grant.kind == v1::Lease::VALIDATE) {
    ABSL_CHECK(epoch_end_.has_value());
    epoch_end_->slices[grant.first] = totals;
    return absl::OkStatus();
  }

  const absl::Status added =
      accrual.Add({grant.round, grant.first, grant.count, grant.version, std::move(contribution)});
  if (!added.ok()) return Diverged(grant, added.message());
  if (scheduler.epochs_trained() > epoch) {
    epoch_end_ = {epoch, accrual.current(), std::vector<LossTotals>(scheduler.validation_slices())};
  }
  Score score{totals};
  for (int i = 0; i < grant.count; ++i)
    score.examples += plan.ExamplesOf(grant.round, grant.first + i);
  return recorder.Trained(grant.round, score);
}

absl::Status Coordinator::Diverged(const Grant& grant, std::string_view symptom) const {
  const Plan& plan = run_->plan;
  const bool train = grant.kind == v1::Lease::TRAIN;
  const int64_t round =
      train ? grant.round : run_->scheduler.epochs_trained() * plan.rounds_per_epoch() - 1;
  return absl::OutOfRangeError(absl::StrCat(
      "the job diverged ", train ? "in" : "after", " round ", round + 1, " (epoch ",
      plan.EpochOf(round) + 1, "): ", symptom, "; lower optimizer.lr, set optimizer.clip_norm or ",
      "schedule.warmup_epochs, and check that data.scale brings the features near 1"));
}

absl::Status Coordinator::Advance() {
  auto& [validation_rows, plan, scheduler, accrual, recorder] = *run_;
  if (!started_) {
    if (ReadyWorkers() < options_.min_workers) return absl::OkStatus();
    started_ = true;
    spdlog::info("training on {} examples an epoch, in {} round(s)",
                 FormatCount(plan.examples_per_epoch()), FormatCount(plan.rounds_per_epoch()));
    RETURN_IF_ERROR(recorder.Begin());
  }
  if (epoch_end_ && !scheduler.training_in_flight()) recorder.PauseTraining();
  if (epoch_end_ && !scheduler.validating()) {
    std::optional<Score> validation;
    if (validation_rows > 0) {
      validation = {.totals = {}, .examples = validation_rows};
      for (const LossTotals& slice : epoch_end_->slices) validation->Add({slice});
    }
    RETURN_IF_ERROR(recorder.EndEpoch(epoch_end_->epoch, epoch_end_->snapshot, validation));
    epoch_end_.reset();
  }
  Dispatch();
  return absl::OkStatus();
}

void Coordinator::Dispatch() {
  const Snapshot& snapshot = epoch_end_ ? epoch_end_->snapshot : run_->accrual.current();
  std::map<WorkerId, v1::ServerMessage> messages;
  for (const Grant& grant : run_->scheduler.Dispatch(snapshot.version)) {
    *messages[grant.worker].add_leases() = run_->scheduler.Describe(grant);
  }
  if (run_->scheduler.training_in_flight()) run_->recorder.ResumeTraining();
  for (auto& [id, message] : messages) {
    Peer& peer = peers_.at(id);
    const bool has_them = std::exchange(peer.version_sent, snapshot.version) == snapshot.version;
    if (!has_them) facts_.bytes_pulled += BytesOf(snapshot.weights);
    peer.link->Send(std::move(message), has_them ? Floats() : snapshot.weights);
  }
}

void Coordinator::Drop(const Link* link, const absl::Status& fault) {
  const auto id = ids_.extract(link);
  if (!id) return;
  const Peer peer = std::move(peers_.extract(id.mapped()).mapped());
  if (fault.ok()) {
    spdlog::info("{} left{}", peer.name, peer.lanes == 0 ? " before it was ready" : "");
  } else {
    spdlog::warn("{} was refused: {}", peer.name, Printable(fault.message()));
  }
  if (peer.lanes == 0) return;
  run_->scheduler.RemoveWorker(id.mapped());
  if (ReadyWorkers() == 0) spdlog::warn("no workers are left; waiting for one to join");
}

int Coordinator::ReadyWorkers() const {
  return static_cast<int>(
      std::ranges::count_if(peers_, [](const auto& entry) { return entry.second.lanes > 0; }));
}

void Coordinator::End(const absl::Status& outcome) {
  facts_.inexact_reasons = admission_.InexactReasons();
  // Before the start, the folder still belongs to whatever ran there last.
  const absl::Status result = started_ ? run_->recorder.End(outcome, facts_) : outcome;
  outcome_ = result;
  for (const auto& [id, peer] : peers_) peer.link->Close(ForWorkers(result));
}

}  // namespace accrual

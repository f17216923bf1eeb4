#include "server/rpc/event_loop.h"

#include <semaphore>

#include "common/base/status.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;

// Pings end the stream of a peer that is frozen or gone, but not of one that only does not read.
constexpr std::chrono::minutes kMaxDelivery{30};
constexpr int kRowBlocksInQueue = 8;

steady_clock::time_point In(std::chrono::duration<double> time) {
  return steady_clock::now() + duration_cast<steady_clock::duration>(time);
}

}  // namespace

EventLoop::EventLoop(Disk& disk, BlockingQueue<Event>& events, size_t table_memory)
    : events_(events),
      runtime_{disk,
               [start = steady_clock::now()] {
                 return std::chrono::duration<double>(steady_clock::now() - start).count();
               },
               [this](Runtime::Task task) { tasks_.Push(std::move(task)); }, table_memory,
               [this](double seconds, Runtime::Task task) {
                 timer_.After(seconds, [this, task = std::move(task)] {
                   if (std::optional<Event> event = task()) events_.Push(*std::move(event));
                 });
               }},
      background_([this] {
        while (const Runtime::Task task = tasks_.Pop().value_or(nullptr)) {
          if (std::optional<Event> event = task()) events_.Push(*std::move(event));
        }
      }) {}

EventLoop::~EventLoop() {
  events_.Close();
  tasks_.Push(nullptr);
}

absl::StatusOr<int> EventLoop::Listen(const ListenOptions& options) {
  ASSIGN_OR_RETURN(server_, accrual::Listen(options, events_));
  return server_->port();
}

void EventLoop::Follow(Redialer redialer) {
  leader_connection_ =
      std::jthread([this, redialer = std::move(redialer)](const std::stop_token& stop) mutable {
        KeepConnected(redialer, stop);
      });
}

std::vector<Event> EventLoop::StopFollowing() {
  leader_connection_ = {};
  std::vector<Event> others;
  while (std::optional<Event> event = events_.PopUntil(steady_clock::now())) {
    interrupted_ |= std::holds_alternative<event::Interrupt>(*event);
    if (!std::holds_alternative<event::LeaderConnected>(*event) &&
        !std::holds_alternative<event::Ordered>(*event) &&
        !std::holds_alternative<event::LeaderLost>(*event)) {
      others.push_back(*std::move(event));
    }
  }
  return others;
}

void EventLoop::KeepConnected(Redialer& redialer, const std::stop_token& stop) {
  const auto room = std::make_shared<std::counting_semaphore<>>(kRowBlocksInQueue);
  while (true) {
    absl::StatusOr<std::unique_ptr<Connection>> dialled = redialer.Next(stop);
    if (!dialled.ok()) {
      events_.Push(event::LeaderLost{dialled.status(), /*for_good=*/true});
      return;
    }
    const std::shared_ptr<Connection> leader = *std::move(dialled);
    const std::stop_callback cancel(stop, [&] { leader->Cancel(); });
    events_.Push(event::LeaderConnected{leader});
    bool accepted = false;
    StandbyWatch watch(redialer, *leader);
    for (v1::ServerMessage message; leader->Receive(message); message = {}) {
      message.has_leaders() ? watch.OnLeaders(message.leaders()) : void(accepted = true);
      event::Ordered ordered{std::move(message)};
      if (ordered.message.order().has_row_block()) {
        room->acquire();
        ordered.receipt = {nullptr, [room](void*) { room->release(); }};
      }
      events_.Push(std::move(ordered));
    }
    const absl::Status end = leader->Finish();
    events_.Push(event::LeaderLost{end});
    if (!IsLoss(end)) return;
    if (accepted) redialer.Renew();
  }
}

absl::Status EventLoop::Run(StateMachine& machine) {
  for (auto tick = steady_clock::now(); !machine.outcome();) {
    if (steady_clock::now() >= tick) {
      machine.Handle(event::Tick{});
      tick = In(std::chrono::duration<double>(kTickSeconds));
    } else if (std::optional<Event> event = events_.PopUntil(tick)) {
      interrupted_ |= std::holds_alternative<event::Interrupt>(*event);
      machine.Handle(*std::move(event));
    }
  }
  return machine.outcome().value_or(absl::OkStatus());
}

void EventLoop::AnswerLatePeers(StateMachine& machine, std::chrono::duration<double> time) {
  const absl::Status outcome = machine.outcome().value_or(absl::OkStatus());
  const bool answers =
      !interrupted_ && !absl::IsCancelled(outcome) && !absl::IsInvalidArgument(outcome);
  const auto until = answers ? In(time) : steady_clock::now();
  const auto deadline = [&] { return machine.delivering() ? until + kMaxDelivery : until; };
  while (steady_clock::now() < deadline()) {
    std::optional<Event> late = events_.PopUntil(deadline());
    if (!late || std::holds_alternative<event::Interrupt>(*late)) break;
    machine.Handle(*std::move(late));
  }
  for (Event& late : events_.Close()) machine.Handle(std::move(late));
}

}  // namespace accrual

#include "client/session.h"

#include <absl/cleanup/cleanup.h>
#include <absl/random/random.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <semaphore>
#include <thread>

#include "client/gradient_sender.h"
#include "client/row_puller.h"
#include "client/weight_receiver.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace accrual {
namespace {

constexpr double kHeartbeatsInLease = 5;
constexpr int kPiecesInQueue = 8;

absl::Status CheckSeat(const v1::Seat& seat, const v1::Graph& graph) {
  int64_t end = 0;
  for (const v1::Shard& shard : seat.shards()) {
    end = shard.begin() == end && shard.end() >= end && end >= 0 ? shard.end() : -1;
  }
  if (end == graph.size()) return absl::OkStatus();
  return absl::InternalError("the server sent shards that do not fit the job");
}

// For a server that is ending the stream, as after a failure, or when it has taken its memory away.
// Its final status is still to be read. Should it have none, the silence makes it drop the worker.
void Drain(Connection& server) {
  server.SetHeartbeat(Connection::kNeverSeconds);
  for (v1::ServerMessage message; server.Receive(message);) {
  }
}

class Session {
 public:
  Session(Connection& leader, Trainer& trainer, const ClientOptions& options, uint64_t& run)
      : leader_(leader), trainer_(trainer), options_(options), run_(run) {}

  SessionEnd Run() {
    const std::stop_callback hand_back(options_.stop, [&] { leader_.Cancel(); });
    if (const absl::Status status = Work(); !status.ok()) {
      leader_.Cancel();
      return {status, /*retry=*/unreachable_ && failure_.ok()};
    }
    const absl::Status end = leader_.Finish();
    if (barred_)
      return {
          absl::PermissionDeniedError(Annotate(end, "the server barred this worker").message())};
    if (end.ok() || IsLoss(end)) return {end, /*retry=*/!end.ok(), welcomed_ && !unreachable_};
    return {Annotate(end, absl::IsAborted(end) ? "the server stopped the job"
                                               : "the server refused this worker")};
  }

 private:
  // OK once the stream has ended, for whatever reason.
  absl::Status Work() {
    v1::ClientMessage hello = Hello();
    hello.mutable_hello()->set_run(run_);
    hello.mutable_hello()->set_process(options_.process);
    hello.mutable_hello()->set_host(Printable(HostName()));
    if (external_ != nullptr) {
      hello.mutable_hello()->set_external(true);
      *hello.mutable_hello()->mutable_script() = external_->Introduce();
    }
    leader_.Send(hello);
    v1::ServerMessage message;
    if (!Receive(message)) return absl::OkStatus();
    if (!message.has_welcome()) return absl::InternalError("the server did not send its job");
    welcomed_ = true;
    heartbeat_seconds_ = message.welcome().lease_seconds() / kHeartbeatsInLease;
    leader_.SetHeartbeat(heartbeat_seconds_);
    const v1::Welcome welcome = message.welcome();
    if (external_ != nullptr) external_->OnWelcome(welcome, leader_.shared_memory().peer_accepts());
    const absl::StatusOr<v1::Ready> ready = trainer_.Prepare(welcome);
    if (!ready.ok()) {
      if (options_.explain_leaving && !absl::IsCancelled(ready.status())) {
        SendFailure(ready.status());
        Drain(leader_);
      }
      return ready.status();
    }
    v1::ClientMessage reply;
    *reply.mutable_ready() = *ready;
    leader_.Send(reply);

    do {
      if (!Receive(message)) return absl::OkStatus();
      if (external_ == nullptr) break;
      if (message.has_wants_weights()) RETURN_IF_ERROR(SendInitialWeights(message.wants_weights()));
      if (message.has_constant()) external_->OnConstant(std::move(*message.mutable_constant()));
    } while (!message.has_seat());
    seat_ = message.seat();
    const v1::Graph& graph = seat_.has_graph() ? seat_.graph() : trainer_.graph(welcome);
    RETURN_IF_ERROR(CheckSeat(seat_, graph));
    RETURN_IF_ERROR(DialFollowers());
    if (external_ != nullptr) external_->OnSeat(seat_);
    std::vector<Connection*> connections = {&leader_};
    for (const auto& follower : followers_) connections.push_back(follower.get());
    const v1::Training& training = welcome.job().training();
    sender_ = std::make_unique<GradientSender>(seat_, connections, training, ready->lanes());
    puller_ = std::make_unique<RowPuller>(graph, connections);
    const bool shares = PushCodec(training).plain() && leader_.shared_memory().peer_accepts();
    spdlog::info("joined job {} through {} with {} lane(s): {}", Printable(welcome.job().name()),
                 shares ? "shared memory" : "gRPC", ready->lanes(),
                 absl::StrJoin(ready->platforms(), "; "));
    RETURN_IF_ERROR(Serve(training, shares));
    return failure_;
  }

  // Takes the messages that may come at any time.
  bool Receive(v1::ServerMessage& message) {
    while (leader_.Receive(message)) {
      barred_ |= message.barred();
      if (message.has_leaders() && options_.on_leaders) options_.on_leaders(message.leaders());
      if (message.barred() || message.has_leaders()) continue;
      if (external_ == nullptr || message.model_file().empty()) return true;
      finishing_ = true;
      external_->OnModelFile(message.model_file(), message.summary());
    }
    return false;
  }

  absl::Status SendInitialWeights(const v1::Graph& graph) {
    // A large model must not wait in the queue as a whole.
    const auto queued = std::make_shared<std::counting_semaphore<>>(kPiecesInQueue);
    const auto send = [&](v1::ClientMessage message) {
      queued->acquire();
      const std::shared_ptr<void> sent(nullptr, [queued](void*) { queued->release(); });
      leader_.Post([sent, message = std::move(message)](Connection::Write write) mutable {
        return write(message);
      });
    };
    ASSIGN_OR_RETURN(const HostBuffer weights,
                     external_->InitialWeights(graph, [&](std::string piece) {
                       v1::ClientMessage message;
                       message.set_constants(std::move(piece));
                       send(std::move(message));
                     }));
    ForEachChunk(weights, [&](v1::Chunk chunk) {
      v1::ClientMessage message;
      *message.mutable_contribution() = std::move(chunk);
      send(std::move(message));
    });
    v1::ClientMessage end;
    end.mutable_trailer();
    leader_.Send(std::move(end));
    return absl::OkStatus();
  }

  v1::ClientMessage Hello() const {
    v1::ClientMessage message;
    message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    message.mutable_hello()->set_name(Printable(options_.name));
    return message;
  }

  absl::Status DialFollowers() {
    v1::ClientMessage hello = Hello();
    hello.mutable_hello()->set_incarnation(seat_.incarnation());
    hello.mutable_hello()->set_worker(seat_.worker());
    for (int shard = 1; shard < seat_.shards_size(); ++shard) {
      auto follower = Dial(seat_.shards(shard).address(), options_.dial, options_.stop);
      unreachable_ = absl::IsUnavailable(follower.status());
      RETURN_IF_ERROR(Annotate(follower.status(), absl::StrCat("shard ", shard)));
      (*follower)->Send(hello);
      (*follower)->SetHeartbeat(heartbeat_seconds_);
      followers_.push_back(*std::move(follower));
    }
    return absl::OkStatus();
  }

  absl::Status Serve(const v1::Training& training, bool shares) {
    WeightReceiver weights({seat_.shards().begin(), seat_.shards().end()}, &trainer_.allocator(),
                           PushCodec(training).remembers());
    // A stuck device can hold the runner's end up too, which gets the time of the latest lease.
    v1::Lease limits;
    std::optional<StallWatch::Working> ending;
    LeaseRunner::Callbacks callbacks = {
        .on_result = std::bind_front(&Session::Push, this),
        .on_gradient = std::bind_front(&Session::PushAhead, this),
        .watch = &watch_,
        .tell = [this](v1::ClientMessage message) { leader_.Send(std::move(message)); },
        .pull = std::bind_front(&Session::Pull, this)};
    if (PushCodec(training).plain() && !(shares && followers_.empty()))
      callbacks.on_bucket = std::bind_front(&Session::PushBucket, this);
    const std::unique_ptr<LeaseRunner> runner = trainer_.Start(std::move(callbacks));
    const absl::Cleanup wake_runner = [&] {
      weights.Abandon();
      puller_->Abandon();
      ending.emplace(&watch_, limits, nullptr);
    };
    std::vector<std::jthread> readers;
    readers.reserve(followers_.size());
    for (int shard = 1; shard < seat_.shards_size(); ++shard) {
      readers.emplace_back(
          [&, shard](const std::stop_token& stop) { ReadFollower(shard, weights, stop); });
    }
    for (v1::ServerMessage message; Receive(message); message.Clear()) {
      if (!message.leases().empty()) {
        limits.set_warn_seconds(message.leases(0).warn_seconds());
        limits.set_hang_seconds(message.leases(0).hang_seconds());
        const v1::Lease& first = message.leases(0);
        if (first.version() > 0 || external_ != nullptr) run_ = seat_.run();
        const auto arriving =
            first.kind() == v1::Lease::SCORE ? nullptr : weights.Expect(first.version());
        RETURN_IF_ERROR(runner->Submit({std::make_move_iterator(message.mutable_leases()->begin()),
                                        std::make_move_iterator(message.mutable_leases()->end())},
                                       arriving));
      }
      if (!message.has_weights() && !message.has_pulled()) continue;
      const absl::Status status = Take(0, leader_, message, weights);
      if (status.ok()) continue;
      if (!absl::IsUnavailable(status)) return status;
      // As Drain, but it keeps the model of a job that has just finished.
      leader_.SetHeartbeat(Connection::kNeverSeconds);
      while (Receive(message)) {
      }
      break;
    }
    return absl::OkStatus();
  }

  absl::Status Take(int shard, Connection& from, const v1::ServerMessage& message,
                    WeightReceiver& weights) {
    return message.has_pulled() ? puller_->Take(from, message.pulled())
                                : weights.Take(shard, from, message.weights());
  }

  // A follower that ends the stream itself tells shard 0, which gives the reason.
  void ReadFollower(int shard, WeightReceiver& weights, const std::stop_token& stop) {
    Connection& follower = *followers_[shard - 1];
    const std::stop_callback cancel(stop, [&] { follower.Cancel(); });
    bool served = false;
    for (v1::ServerMessage message; follower.Receive(message); message.Clear()) {
      served = true;
      const absl::Status status = Take(shard, follower, message, weights);
      if (status.ok()) continue;
      if (!absl::IsUnavailable(status)) {
        Push(status);
        follower.Cancel();
      }
      Drain(follower);
      break;
    }
    const absl::Status end = follower.Finish();
    if (absl::IsInvalidArgument(end)) Push(Annotate(end, absl::StrCat("shard ", shard)));
    // Once the model is being sent, the followers may exit.
    if (!IsLoss(end) || stop.stop_requested() || finishing_) return;
    if (!served) unreachable_ = true;
    leader_.Cancel();
  }

  absl::Status Pull(const v1::Lease& lease, RowSet& rows) {
    const StallWatch::Waiting waiting(watch_);
    return puller_->Pull(lease, rows);
  }

  void PushAhead(const v1::Lease& lease, const HostBuffer& contribution, size_t begin) {
    const StallWatch::Waiting waiting(watch_);
    const std::lock_guard lock(push_mutex_);
    if (failure_.ok()) sender_->SendAhead(lease, contribution, begin);
  }

  void PushBucket(const v1::Lease& lease, const HostBuffer& contribution, size_t begin,
                  size_t end) {
    const std::lock_guard lock(push_mutex_);
    if (failure_.ok()) sender_->SendBucket(lease, contribution, begin, end);
  }

  void Push(absl::StatusOr<LeaseResult> result) {
    const StallWatch::Waiting waiting(watch_);
    const std::lock_guard lock(push_mutex_);
    if (!failure_.ok()) return;
    if (result.ok()) return sender_->Send(*std::move(result));
    failure_ = result.status();
    if (options_.on_failure) options_.on_failure(failure_);
    SendFailure(failure_);
  }

  void SendFailure(const absl::Status& failure) {
    v1::ClientMessage message;
    message.set_failure(Printable(failure.message()));
    leader_.Send(message);
  }

  Connection& leader_;
  Trainer& trainer_;
  const ClientOptions& options_;
  ExternalModel* const external_ = trainer_.external();
  uint64_t& run_;
  std::atomic<bool> finishing_ = false;
  bool welcomed_ = false;
  bool barred_ = false;
  std::atomic<bool> unreachable_ = false;  // A follower is.
  double heartbeat_seconds_ = 0;
  v1::Seat seat_;
  std::vector<std::unique_ptr<Connection>> followers_;  // Shard 1 first.
  std::unique_ptr<RowPuller> puller_;
  std::mutex push_mutex_;
  // Guarded by push_mutex_ while there are other threads.
  std::unique_ptr<GradientSender> sender_;
  absl::Status failure_;
  StallWatch watch_{
      {[this](const v1::ClientMessage& stall) { leader_.Send(stall); }, options_.on_hang}};
};

}  // namespace

SessionEnd RunSession(Connection& leader, Trainer& trainer, const ClientOptions& options,
                      uint64_t& run) {
  return Session(leader, trainer, options, run).Run();
}

absl::Status RunClient(Redialer redialer, Trainer& trainer, const ClientOptions& options) {
  uint64_t run = options.run;
  ClientOptions own = options;
  own.process = absl::Uniform<uint64_t>(absl::BitGen()) | 1;
  absl::Status loss;
  bool connected = true;
  while (true) {
    const absl::StatusOr<std::unique_ptr<Connection>> leader = redialer.Next(options.stop);
    if (absl::IsDeadlineExceeded(leader.status()) && !loss.ok()) {
      return Annotate(leader.status(), absl::StrCat("lost the server (", loss.message(), ")"));
    }
    RETURN_IF_ERROR(leader.status());
    StandbyWatch watch(redialer, **leader);
    own.on_leaders = std::bind_front(&StandbyWatch::OnLeaders, &watch);
    const SessionEnd end = RunSession(**leader, trainer, own, run);
    if (!end.retry) return end.status;
    if (options.stop.stop_requested()) return absl::CancelledError("interrupted");
    // The patience runs from the first of the sessions that came to nothing.
    if (std::exchange(connected, end.connected) || connected) redialer.Renew();
    if (std::exchange(loss, end.status) != end.status || end.connected) {
      spdlog::info("lost the server: {}; joining again", Printable(loss.message()));
    }
  }
}

}  // namespace accrual

#include "worker/session.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "common/dial.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "worker/lanes.h"
#include "worker/pusher.h"
#include "worker/replica.h"
#include "worker/stall_watch.h"
#include "worker/team.h"
#include "worker/weight_receiver.h"

namespace accrual {
namespace {

constexpr double kHeartbeatsInLease = 5;

absl::Status CheckSeat(const v1::Seat& seat, const v1::Graph& graph) {
  int64_t end = 0;
  for (const v1::Shard& shard : seat.shards()) {
    end = shard.begin() == end && shard.end() >= end && end >= 0 ? shard.end() : -1;
  }
  if (end == graph.size()) return absl::OkStatus();
  return absl::InternalError("the server sent shards that do not fit the job");
}

absl::Status CheckLease(const v1::Lease& lease, const Workload& workload) {
  const bool train = lease.kind() == v1::Lease::TRAIN;
  const JobData& data = workload.data;
  const int64_t rows = train ? data.train.rows() : (data.validation ? data.validation->rows() : 0);
  const int64_t batch = workload.job.training().batch_size();
  const auto valid = [&](const v1::Assignment& assignment) {
    const bool needs_factors = train && workload.job.has_local_optimizer();
    const auto exists = [&](uint32_t row) { return row < rows; };
    return !assignment.rows().empty() && std::ranges::all_of(assignment.rows(), exists) &&
           assignment.next_rows_size() <= batch &&
           std::ranges::all_of(assignment.next_rows(), exists) &&
           (!needs_factors || assignment.lr_factors_size() * batch >= assignment.rows_size());
  };
  if (lease.version() >= 0 && !lease.assignments().empty() &&
      std::ranges::all_of(lease.assignments(), valid)) {
    return absl::OkStatus();
  }
  return absl::InternalError("the server sent a lease that does not fit the job");
}

// Tells the user now, and not in the middle of a pass, if the device's memory cannot do.
absl::Status CheckMemory(const Workload& workload, const Hardware& hardware) {
  if (!hardware.cache.budget) return absl::OkStatus();
  Device& device = *hardware.devices.front();
  RETURN_IF_ERROR(device.BindThread());
  BufferCache cache(device, hardware.cache);
  return Replica(workload.job, workload.graph, workload.datasets(), device, cache).CheckFits();
}

int LanesFor(const Workload& workload, const Hardware& hardware) {
  return std::min(static_cast<int>(hardware.devices.size()), workload.job.training().slots());
}

v1::Ready MakeReady(const Workload& workload, const Hardware& hardware) {
  v1::Ready ready;
  ready.set_lanes(LanesFor(workload, hardware));
  std::set<std::string> kinds;
  for (const auto& device : hardware.devices) kinds.insert(device->Describe());
  for (const std::string& kind : kinds) {
    ready.add_platforms(absl::StrCat("accrual ", kRelease, ", ", kind));
  }
  *ready.mutable_train() = workload.data.train.Describe();
  if (workload.data.validation) *ready.mutable_validation() = workload.data.validation->Describe();
  *ready.mutable_preprocessing() = workload.data.preprocessing;
  if (hardware.team && std::cmp_less(ready.lanes(), hardware.devices.size())) {
    spdlog::warn("there are more GPUs than the job's {} slot(s), so some will idle", ready.lanes());
  }
  if (hardware.devices.front()->is_host() &&
      workload.job.training().precision() != v1::Training::FP32) {
    spdlog::warn("training.precision is for GPUs; the CPU computes in fp32");
  }
  return ready;
}

// For a server that is ending the stream, as after a failure, or when it has taken its memory away.
// Its last word is still to be read. Should it have none, the silence makes it drop the worker.
void Drain(Connection& server) {
  server.SetHeartbeat(Connection::kNeverSeconds);
  for (v1::ServerMessage message; server.Receive(message);) {
  }
}

class Session {
 public:
  Session(Connection& leader, const Hardware& hardware, const WorkerOptions& options,
          WorkerMemory& memory)
      : leader_(leader), hardware_(hardware), options_(options), memory_(memory) {}

  SessionEnd Run() {
    const std::stop_callback hand_back(options_.stop, [&] { leader_.Cancel(); });
    if (const absl::Status status = Work(); !status.ok()) {
      leader_.Cancel();
      return {status, /*retry=*/unreachable_ && failure_.ok()};
    }
    const absl::Status end = leader_.Finish();
    if (end.ok() || IsLoss(end)) return {end, /*retry=*/!end.ok(), welcomed_ && !unreachable_};
    return {Annotate(end, absl::IsAborted(end) ? "the server stopped the job"
                                               : "the server refused this worker")};
  }

 private:
  // OK once the stream has ended, for whatever reason.
  absl::Status Work() {
    v1::ClientMessage hello = Hello();
    hello.mutable_hello()->set_run(memory_.run);
    leader_.Send(hello, {});
    v1::ServerMessage message;
    if (!leader_.Receive(message)) return absl::OkStatus();
    if (!message.has_welcome()) return absl::InternalError("the server did not send its job");
    welcomed_ = true;
    heartbeat_seconds_ = message.welcome().lease_seconds() / kHeartbeatsInLease;
    leader_.SetHeartbeat(heartbeat_seconds_);
    if (const absl::Status unfit = Prepare(message.welcome()); !unfit.ok()) {
      if (options_.explain_leaving) {
        SendFailure(unfit);
        Drain(leader_);
      }
      return unfit;
    }
    v1::ClientMessage ready;
    *ready.mutable_ready() = memory_.ready;
    leader_.Send(ready, {});

    if (!leader_.Receive(message)) return absl::OkStatus();
    seat_ = message.seat();
    RETURN_IF_ERROR(CheckSeat(seat_, memory_.workload->graph));
    RETURN_IF_ERROR(DialFollowers());
    std::vector<Connection*> connections = {&leader_};
    for (const auto& follower : followers_) connections.push_back(follower.get());
    pusher_ = std::make_unique<Pusher>(
        seat_, connections, PushCodec(memory_.workload->job.training()), memory_.ready.lanes(),
        hardware_.team || !hardware_.devices.front()->is_host());
    spdlog::info("joined job {} through {} with {} lane(s): {}",
                 Printable(memory_.workload->job.name()),
                 leader_.SharesMemory() ? "shared memory" : "gRPC", memory_.ready.lanes(),
                 absl::StrJoin(memory_.ready.platforms(), "; "));
    RETURN_IF_ERROR(Serve(*memory_.workload));
    return failure_;
  }

  v1::ClientMessage Hello() const {
    v1::ClientMessage message;
    message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    message.mutable_hello()->set_name(Printable(options_.name));
    return message;
  }

  absl::Status Prepare(const v1::Welcome& welcome) {
    using google::protobuf::util::MessageDifferencer;
    if (memory_.workload && MessageDifferencer::Equals(memory_.workload->job, welcome.job()) &&
        MessageDifferencer::Equals(memory_.workload->graph, welcome.graph()) &&
        memory_.ready.preprocessing().version() == welcome.preprocessing_version()) {
      return absl::OkStatus();
    }
    memory_.workload.reset();
    ASSIGN_OR_RETURN(JobData data, LoadJobData(welcome.job(), welcome.graph(), options_.data_root,
                                               welcome.preprocessing_version()));
    memory_.workload = std::make_unique<Workload>(welcome.job(), welcome.graph(), std::move(data));
    RETURN_IF_ERROR(CheckMemory(*memory_.workload, hardware_));
    memory_.ready = MakeReady(*memory_.workload, hardware_);
    return absl::OkStatus();
  }

  absl::Status DialFollowers() {
    v1::ClientMessage hello = Hello();
    hello.mutable_hello()->set_incarnation(seat_.incarnation());
    hello.mutable_hello()->set_worker(seat_.worker());
    for (int shard = 1; shard < seat_.shards_size(); ++shard) {
      auto follower = Dial(seat_.shards(shard).address(), options_.dial, options_.stop);
      unreachable_ = absl::IsUnavailable(follower.status());
      RETURN_IF_ERROR(Annotate(follower.status(), absl::StrCat("shard ", shard)));
      (*follower)->Send(hello, {});
      (*follower)->SetHeartbeat(heartbeat_seconds_);
      followers_.push_back(*std::move(follower));
    }
    return absl::OkStatus();
  }

  std::unique_ptr<Engine> MakeEngine(const Workload& workload) {
    Engine::Callback push = [this](const absl::StatusOr<LeaseResult>& result) { Push(result); };
    if (hardware_.team) return std::make_unique<Team>(workload, hardware_, std::move(push));
    return std::make_unique<Lanes>(workload, hardware_, memory_.ready.lanes(), std::move(push),
                                   [this](const Floats& contribution, size_t begin) {
                                     const std::lock_guard lock(push_mutex_);
                                     pusher_->PushAhead(contribution, begin);
                                   });
  }

  absl::Status Serve(const Workload& workload) {
    WeightReceiver weights({seat_.shards().begin(), seat_.shards().end()},
                           *hardware_.devices.front(),
                           PushCodec(workload.job.training()).remembers());
    // A stuck device can hold the engine's end up too, which gets the time of the latest lease.
    v1::Lease limits;
    std::optional<StallWatch::Working> ending;
    const std::unique_ptr<Engine> engine = MakeEngine(workload);
    engine->WatchWith(watch_);
    const absl::Cleanup wake_engine = [&] {
      weights.Abandon();
      ending.emplace(&watch_, limits, nullptr);
    };
    std::vector<std::jthread> readers;
    readers.reserve(followers_.size());
    for (int shard = 1; shard < seat_.shards_size(); ++shard) {
      readers.emplace_back(
          [&, shard](const std::stop_token& stop) { ReadFollower(shard, weights, stop); });
    }
    for (v1::ServerMessage message; leader_.Receive(message); message.Clear()) {
      for (const v1::Lease& lease : message.leases()) RETURN_IF_ERROR(CheckLease(lease, workload));
      if (!message.leases().empty()) {
        limits.set_warn_seconds(message.leases(0).warn_seconds());
        limits.set_hang_seconds(message.leases(0).hang_seconds());
        if (message.leases(0).version() > 0) memory_.run = seat_.run();
        const auto& arriving = weights.Expect(message.leases(0).version());
        engine->Submit({std::make_move_iterator(message.mutable_leases()->begin()),
                        std::make_move_iterator(message.mutable_leases()->end())},
                       arriving);
      }
      if (!message.has_weights()) continue;
      const absl::Status status = weights.Take(0, leader_, message.weights());
      if (status.ok()) continue;
      if (!absl::IsUnavailable(status)) return status;
      Drain(leader_);
      break;
    }
    return absl::OkStatus();
  }

  // A follower that ends the stream itself tells shard 0, which has the last word.
  void ReadFollower(int shard, WeightReceiver& weights, const std::stop_token& stop) {
    Connection& follower = *followers_[shard - 1];
    const std::stop_callback cancel(stop, [&] { follower.Cancel(); });
    bool served = false;
    for (v1::ServerMessage message; follower.Receive(message); message.Clear()) {
      served = true;
      const absl::Status status = weights.Take(shard, follower, message.weights());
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
    if (!IsLoss(end) || stop.stop_requested()) return;
    if (!served) unreachable_ = true;
    leader_.Cancel();
  }

  void Push(const absl::StatusOr<LeaseResult>& result) {
    const StallWatch::Waiting waiting(watch_);
    const std::lock_guard lock(push_mutex_);
    if (!failure_.ok()) return;
    if (result.ok()) return pusher_->Push(*result);
    failure_ = result.status();
    if (options_.on_failure) options_.on_failure(failure_);
    SendFailure(failure_);
  }

  void SendFailure(const absl::Status& failure) {
    v1::ClientMessage message;
    message.set_failure(Printable(failure.message()));
    leader_.Send(message, {});
  }

  Connection& leader_;
  const Hardware& hardware_;
  const WorkerOptions& options_;
  WorkerMemory& memory_;
  bool welcomed_ = false;
  std::atomic<bool> unreachable_ = false;  // A follower is.
  double heartbeat_seconds_ = 0;
  v1::Seat seat_;
  std::vector<std::unique_ptr<Connection>> followers_;  // Shard 1 first.
  std::mutex push_mutex_;
  // Guarded by push_mutex_ while there are other threads.
  std::unique_ptr<Pusher> pusher_;
  absl::Status failure_;
  StallWatch watch_{
      {[this](const v1::ClientMessage& news) { leader_.Send(news, {}); }, options_.on_hang}};
};

}  // namespace

SessionEnd RunSession(Connection& leader, const Hardware& hardware, const WorkerOptions& options,
                      WorkerMemory& memory) {
  return Session(leader, hardware, options, memory).Run();
}

}  // namespace accrual

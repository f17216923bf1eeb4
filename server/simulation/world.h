// Time, processes and streams for a simulation, all from one seed and on one thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>

#include "common/base/random.h"
#include "common/net/connection.h"
#include "server/event.h"

namespace accrual::simulation {

// A process, from one start to its death. Nothing runs on it while it is frozen, or once it is
// dead.
struct Process {
  bool alive = true;
  double frozen_until = 0;
  double cut_off_until = 0;  // From the network, but not from its disk.
};
using ProcessPtr = std::shared_ptr<Process>;

class World {
 public:
  explicit World(uint64_t seed) : seed_(seed) {}

  double now() const { return now_; }
  int Below(int bound) { return static_cast<int>(RandomBits(seed_, draws_++) % bound); }
  double Between(double low, double high) {
    return low + (high - low) * RandomUniform(seed_, draws_++);
  }

  // Actions of one time run in the order in which they were added. `process` may be null.
  void At(double time, ProcessPtr process, std::function<void()> action) {
    actions_.emplace(std::pair(time, added_++), Entry{std::move(process), std::move(action)});
  }
  void After(double delay, ProcessPtr process, std::function<void()> action) {
    At(now_ + delay, std::move(process), std::move(action));
  }

  // Returns false if nothing is left to happen.
  bool Step() {
    if (actions_.empty()) return false;
    auto next = actions_.extract(actions_.begin());
    now_ = next.key().first;
    const ProcessPtr& process = next.mapped().process;
    if (process && process->alive && process->frozen_until > now_) {
      next.key().first = process->frozen_until;
      actions_.insert(std::move(next));
    } else if (!process || process->alive) {
      next.mapped().action();
    }
    return true;
  }

 private:
  struct Entry {
    ProcessPtr process;
    std::function<void()> action;
  };

  const uint64_t seed_;
  uint64_t draws_ = 0;
  double now_ = 0;
  int64_t added_ = 0;
  std::map<std::pair<double, int64_t>, Entry> actions_;
};

// Both ends of a stream. Each direction keeps its order, and takes a random time, so that
// different streams overtake each other.
class Stream : public PeerStream, public Connection, public std::enable_shared_from_this<Stream> {
 public:
  struct Client {
    ProcessPtr process;
    std::function<void(v1::ServerMessage, HostBuffer)> on_message;
    std::function<void(absl::Status)> on_end;
  };
  struct Server {
    ProcessPtr process;
    std::function<void(Event)> on_event;
  };

  Stream(World& world, Client client, Server server)
      : world_(world), client_(std::move(client)), server_(std::move(server)) {}

  bool Joins(const ProcessPtr& process) const {
    return client_.process == process || server_.process == process;
  }
  bool open() const { return !closed_ && !cancelled_; }
  bool open_at_client() const { return !cancelled_; }

  // Nothing more gets through, and each end learns of it at some time within `silence`.
  void Cut(double silence) {
    if (std::exchange(cut_, true)) return;
    world_.At(std::max(up_at_, world_.now() + world_.Between(0, silence)), server_.process,
              [self = shared_from_this()] { self->EndAtServer(); });
    world_.At(std::max(down_at_, world_.now() + world_.Between(0, silence)), client_.process,
              [self = shared_from_this()] { self->EndAtClient(absl::UnavailableError("cut")); });
  }

  void Accept(const BufferPool&, int) override {}

  void Send(v1::ServerMessage message, Weights weights) override {
    if (closed_) return;
    Down([this, message = std::move(message), weights = std::move(weights.values)]() mutable {
      if (!cancelled_) client_.on_message(std::move(message), std::move(weights));
    });
  }

  void SendHeartbeats(double seconds) override {
    if (std::exchange(heartbeat_seconds_, seconds) == 0) BeatLater();
  }

  void Close(const absl::Status& reason) override {
    if (std::exchange(closed_, true)) return;
    Down([this, reason] { EndAtClient(reason); });
    world_.After(0, server_.process, [self = shared_from_this()] { self->EndAtServer(); });
  }

  // A client that is awake has sent a heartbeat since the last call.
  bool TakeHeard() override { return !cut_ && client_.process->frozen_until <= world_.now(); }

  using Connection::Send;
  void Post(Writer writer) override {
    writer([&](v1::ClientMessage& message) {
      if (!cancelled_)
        Up([this, message] { Deliver(event::Received{shared_from_this(), message}); });
      return true;
    });
  }

  // The contribution's end comes ahead in pieces, which name `slots`, and the rest and the
  // rows with the trailer.
  void Push(const v1::ClientMessage& trailer, const v1::Slots& slots,
            const HostBuffer& contribution, const RowSet& rows) {
    if (cancelled_) return;
    const HostBuffer staged = HostBuffer::Filled(contribution.size(), NAN);
    for (size_t end = staged.size();;) {
      const size_t begin = world_.Below(3) == 0 ? 0 : world_.Below(static_cast<int>(end) + 1);
      Up([=, this] {
        std::ranges::copy(contribution.Slice(begin, end).span(), staged.data() + begin);
        if (begin == 0) {
          return Deliver(event::Received{.stream = shared_from_this(),
                                         .message = trailer,
                                         .contribution = staged,
                                         .rows = rows});
        }
        Deliver(event::Partial{shared_from_this(), slots, staged, begin});
      });
      if (begin == 0) return;
      end = begin;
    }
  }

  void Cancel() override {
    if (std::exchange(cancelled_, true)) return;
    Up([this] { EndAtServer(); });
    world_.After(0, client_.process,
                 [self = shared_from_this()] { self->EndAtClient(absl::CancelledError("")); });
  }

  // The client is called back instead.
  void SetHeartbeat(double) override {}
  bool Receive(v1::ServerMessage&) override { return false; }
  absl::Status Finish() override { return absl::UnimplementedError("see Client::on_end"); }

 private:
  void BeatLater() {
    world_.After(heartbeat_seconds_, server_.process, [self = shared_from_this()] {
      if (self->closed_) return;
      self->Send({}, {});
      self->BeatLater();
    });
  }
  void Travel(double& arrives_at, const ProcessPtr& to, std::function<void()> action) {
    if (cut_) return;
    arrives_at =
        std::max(arrives_at, world_.now() + world_.Between(0, world_.Below(8) == 0 ? 0.03 : 0.002));
    world_.At(arrives_at, to,
              [self = shared_from_this(), action = std::move(action)] { action(); });
  }
  void Up(std::function<void()> action) { Travel(up_at_, server_.process, std::move(action)); }
  void Deliver(Event event) {
    if (!left_) server_.on_event(std::move(event));
  }
  void Down(std::function<void()> action) { Travel(down_at_, client_.process, std::move(action)); }

  void EndAtServer() {
    closed_ = true;
    if (!std::exchange(left_, true)) server_.on_event(event::Left{shared_from_this()});
  }
  void EndAtClient(const absl::Status& status) {
    cancelled_ = true;
    if (!std::exchange(ended_, true)) client_.on_end(status);
  }

  World& world_;
  const Client client_;
  const Server server_;
  double heartbeat_seconds_ = 0;
  double up_at_ = 0;
  double down_at_ = 0;
  bool cut_ = false;
  bool closed_ = false;  // By the server, which has then `left_`.
  bool left_ = false;
  bool cancelled_ = false;  // By the client, for which it has then `ended_`.
  bool ended_ = false;
};

// Opens a stream to the server at that address. Null while that is down.
using Dialer = std::function<std::shared_ptr<Stream>(const std::string& address, Stream::Client)>;

}  // namespace accrual::simulation

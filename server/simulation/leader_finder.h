#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/simulation/world.h"

namespace accrual::simulation {

// What Redialer and StandbyWatch do for a process: it tries the servers of a shard in turn, and
// leaves the primary once the standby has taken over.
class LeaderFinder {
 public:
  LeaderFinder(ProcessPtr process, Dialer dial, std::vector<std::string> addresses)
      : process_(std::move(process)), dial_(std::move(dial)), addresses_(std::move(addresses)) {}

  // Null if that one is down.
  std::shared_ptr<Stream> Next(Stream::Client client) {
    Watch("");
    if (addresses_.empty()) return nullptr;
    std::shared_ptr<Stream> stream =
        dial_(addresses_[next_++ % addresses_.size()], std::move(client));
    current_ = stream;
    return stream;
  }

  void Prefer(const std::string& address) {
    next_ = std::ranges::find(addresses_, address) - addresses_.begin();
    if (next_ == addresses_.size()) addresses_.push_back(address);
  }

  void OnLeaders(const v1::Leaders& leaders) {
    Prefer(leaders.primary());
    Watch(leaders.standby());
  }

 private:
  void Watch(const std::string& standby) {
    if (const std::shared_ptr<Stream> old = std::exchange(watch_, {}).lock()) old->Cancel();
    if (standby.empty()) return;
    const auto on_end = [this, standby, primary = current_](const absl::Status& end) {
      const std::shared_ptr<Stream> stream = primary.lock();
      if (!end.ok() || !stream || !stream->open_at_client()) return;
      Prefer(standby);
      stream->Cancel();
    };
    const std::shared_ptr<Stream> watch =
        dial_(standby, {process_, [](const auto&, const auto&) {}, on_end});
    if (!watch) return;
    v1::ClientMessage hello;
    hello.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    hello.mutable_hello()->set_watch(true);
    watch->Send(hello);
    watch_ = watch;
  }

  const ProcessPtr process_;
  const Dialer dial_;
  std::vector<std::string> addresses_;
  size_t next_ = 0;
  std::weak_ptr<Stream> current_;
  std::weak_ptr<Stream> watch_;
};

}  // namespace accrual::simulation

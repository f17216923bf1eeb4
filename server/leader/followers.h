#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/peer_stream.h"

namespace accrual {

// Shard 0's streams from the other shards.
class Followers {
 public:
  struct Member {
    std::shared_ptr<PeerStream> stream;
    v1::Report::Offer offer;
    bool started = false;
    std::optional<v1::JobStatus::Standby> standby = {};  // If its shard has had one.
    // Those that have followed its offer, if that says that it holds updates.
    std::vector<v1::Report::Held> held = {};

    bool offered() const {
      return offer.memory().held_version() == 0 || (!held.empty() && !held.back().more());
    }
  };

  explicit Followers(int shards) : shards_(shards) {}

  int shards() const { return shards_; }
  bool complete() const { return std::ssize(members_) == shards_ - 1; }
  bool offered() const {
    return complete() &&
           std::ranges::all_of(members_, [](const auto& entry) { return entry.second.offered(); });
  }
  std::map<int, Member>& members() { return members_; }
  const std::map<int, Member>& members() const { return members_; }

  std::optional<int> IndexOf(const PeerStream* stream) const {
    for (const auto& [index, member] : members_) {
      if (member.stream.get() == stream) return index;
    }
    return std::nullopt;
  }

  void Order(int index, v1::Order order) const {
    v1::ServerMessage message;
    *message.mutable_order() = std::move(order);
    members_.at(index).stream->Send(std::move(message), {});
  }

  void Remove(int index, const absl::Status& reason) {
    if (const auto entry = members_.extract(index)) entry.mapped().stream->Close(reason);
  }

  void RemoveAll(const absl::Status& reason) {
    while (!members_.empty()) Remove(members_.begin()->first, reason);
  }

 private:
  const int shards_;
  std::map<int, Member> members_;  // By index, from 1.
};

}  // namespace accrual

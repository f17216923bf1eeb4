#include "server/roster.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "server/event.h"

namespace accrual {

Roster::Peer& Roster::Add(WorkerId id, Peer peer) {
  ids_[peer.link.get()] = id;
  return peers_[id] = std::move(peer);
}

void Roster::Remove(WorkerId id, const absl::Status& reason) {
  const auto entry = peers_.extract(id);
  if (!entry) return;
  ids_.erase(entry.mapped().link.get());
  entry.mapped().link->Close(reason);
}

void Roster::RemoveAll(const absl::Status& reason) {
  while (!peers_.empty()) Remove(peers_.begin()->first, reason);
}

std::optional<WorkerId> Roster::IdOf(const Link* link) const {
  const auto found = ids_.find(link);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

Roster::Peer* Roster::Find(WorkerId id) {
  const auto found = peers_.find(id);
  return found == peers_.end() ? nullptr : &found->second;
}

std::string Roster::NameOf(WorkerId id) const {
  return absl::StrCat("worker ", id, " (", peers_.at(id).name, ")");
}

std::vector<WorkerId> Roster::Expired(double now, double lease_seconds) {
  // After a longer gap, it is this server that was not listening.
  const double passed = std::min(now - std::exchange(ticked_at_, now), 4 * kTickSeconds);
  std::vector<WorkerId> expired;
  for (auto& [id, peer] : peers_) {
    peer.silent_seconds = peer.link->TakeHeard() ? 0 : peer.silent_seconds + passed;
    if (peer.silent_seconds > lease_seconds) expired.push_back(id);
  }
  return expired;
}

absl::Status LeaseExpired(double lease_seconds) {
  return absl::UnavailableError(
      absl::StrCat("its lease expired after ", lease_seconds, " s of silence"));
}

}  // namespace accrual

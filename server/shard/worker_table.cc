#include "server/shard/worker_table.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "server/event.h"

namespace accrual {

double TickGap::Next(double now) {
  return std::min(now - std::exchange(ticked_at_, now), 4 * kTickSeconds);
}

WorkerTable::Peer& WorkerTable::Add(WorkerId id, Peer peer) {
  ids_[peer.stream.get()] = id;
  return peers_[id] = std::move(peer);
}

void WorkerTable::Remove(WorkerId id, const absl::Status& reason) {
  const auto entry = peers_.extract(id);
  if (!entry) return;
  ids_.erase(entry.mapped().stream.get());
  entry.mapped().stream->Close(reason);
}

void WorkerTable::RemoveAll(const absl::Status& reason) {
  while (!peers_.empty()) Remove(peers_.begin()->first, reason);
}

std::optional<WorkerId> WorkerTable::IdOf(const PeerStream* stream) const {
  const auto found = ids_.find(stream);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

WorkerTable::Peer* WorkerTable::Find(WorkerId id) {
  const auto found = peers_.find(id);
  return found == peers_.end() ? nullptr : &found->second;
}

std::string WorkerTable::NameOf(WorkerId id) const {
  return absl::StrCat("worker ", id, " (", peers_.at(id).name, ")");
}

bool WorkerTable::HeardWithin(double seconds) const {
  return std::ranges::any_of(
      peers_, [&](const auto& entry) { return entry.second.silent_seconds < seconds; });
}

std::vector<WorkerId> WorkerTable::Expired(double now, double lease_seconds) {
  const double passed = gap_.Next(now);
  std::vector<WorkerId> expired;
  for (auto& [id, peer] : peers_) {
    peer.silent_seconds = peer.stream->TakeHeard() ? 0 : peer.silent_seconds + passed;
    if (peer.silent_seconds > lease_seconds) expired.push_back(id);
  }
  return expired;
}

absl::Status CheckProtocol(const v1::Hello& hello) {
  if (hello.protocol_version() == v1::PROTOCOL_VERSION) return absl::OkStatus();
  return BadInput("it speaks protocol ", hello.protocol_version(), ", and the server protocol ",
                  v1::PROTOCOL_VERSION, "; run accrual ", kRelease, " on both");
}

absl::Status NoWorkerFor(double seconds) {
  return absl::DeadlineExceededError(absl::StrCat("there was no worker for ",
                                                  FormatDuration(seconds),
                                                  "; start some, or raise --worker-timeout"));
}

absl::Status LeaseExpired(double lease_seconds) {
  return absl::UnavailableError(
      absl::StrCat("its lease expired after ", lease_seconds, " s of silence"));
}

}  // namespace accrual

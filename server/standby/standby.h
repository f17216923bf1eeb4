#pragma once

#include <absl/status/status.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/standby/shard_copy.h"

namespace accrual {

// A server that is not its shard's primary. It keeps a copy of the primary's shard, and ends once
// it has created the next term: at once if it has caught up and loses the primary, and otherwise
// only when the primary has ended, or has been silent in the store for its lease.
class Standby : public StateMachine {
 public:
  struct Options {
    v1::Report::Offer offer;  // With its index, count and address, and any job.
    // It was started as a standby. If not, it becomes one only where the shard has had one.
    bool asked = false;
    bool overwrite = false;
    bool can_dial = true;  // With certificates of the user's, that takes --tls-ca.
    // How long it waits without a primary, and for one that it may not stand by for.
    double connect_timeout = 600;
    double lock_timeout = 0;
    double store_timeout = 600;  // For the store's first answer.
    // Makes that the first address at which the primary is looked for.
    std::function<void(const std::string&)> dial;
  };

  // `runtime` must outlive it, and the shard that it hands over.
  Standby(const Runtime& runtime, std::shared_ptr<Terms> terms, Options options);

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }

  // After an outcome that is OK. Empty if that means that the job has finished.
  std::optional<Takeover> TakeOver() { return std::exchange(takeover_, std::nullopt); }
  // The events of the streams that are open, for the primary that it becomes.
  std::vector<Event> TakeEvents() { return std::exchange(events_, {}); }

 private:
  void OnPeer(event::Received received);
  void Redirect(PeerStream& stream) const;
  void OnConnected(std::shared_ptr<Connection> primary);
  absl::Status OnFeed(v1::Feed& feed);
  absl::Status CheckStore(const v1::Term& term) const;
  void OnLost(const absl::Status& reason, bool for_good);
  void OnTick();
  absl::Status Decide(const Terms::View& view);
  void Claim(int64_t number, bool paired, bool insist);
  void Promote();
  void Disconnect();
  void End(const absl::Status& outcome);
  bool ready() const { return copy_ && copy_->ready(); }
  void Describe(v1::JobStatus& status) const;

  const Runtime& runtime_;
  const std::shared_ptr<Terms> terms_;
  const Options options_;
  const double began_at_;
  TickGap gap_;
  std::string holder_address_;
  v1::Leaders leaders_;

  std::shared_ptr<Connection> primary_;
  std::optional<v1::Term> term_;  // Once the primary has let it in.
  std::optional<ShardCopy> copy_;
  double lease_seconds_ = 0;
  double silent_seconds_ = 0;
  double alone_seconds_ = 0;
  absl::Status last_loss_;

  bool met_primary_ = false;
  bool claiming_ = false;
  std::vector<Event> events_;  // Of peers that came during the claim.
  // Not a set, whose order of addresses would keep a simulation from repeating.
  std::vector<std::shared_ptr<PeerStream>> watchers_;
  std::optional<Takeover> takeover_;
  std::optional<absl::Status> outcome_;
};

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <memory>
#include <optional>
#include <string>

#include "server/checkpoint/store.h"
#include "server/event.h"
#include "server/shard/shard_loader.h"
#include "server/shard/worker_table.h"
#include "server/standby/standby_link.h"
#include "server/standby/takeover.h"

namespace accrual {

// The primary of a shard other than 0. It connects its Shard to the leader, the workers and any
// standby. When its stream to the leader ends, it offers the next one what it has in memory.
class Follower : public StateMachine {
 public:
  // `offer` has its index, count and address, and any job. `runtime` must outlive the follower.
  Follower(v1::Report::Offer offer, const Runtime& runtime, Takeover takeover);

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }

 private:
  enum class Phase : uint8_t {
    kWaiting,  // For an Order.Start.
    kLoading,
    kFull,  // Its tables have no room, and the leader ends the job.
    kServing,
  };

  void OnLeaderConnected(std::shared_ptr<Connection> leader);
  void OnLeader(v1::ServerMessage& message);
  void OnLeaderLost(const event::LeaderLost& lost);
  void OnInterrupt();
  void OnTick();
  absl::Status OnPeer(event::Received& received);
  void Lose(PeerStream& stream, const absl::Status& reason);
  void AdvanceStandby();

  absl::Status OnOrder(v1::Order& order);
  absl::Status Start(v1::Order::Start start);
  void SetShard(std::unique_ptr<Shard> shard);
  void Begin();

  void Report(v1::Report report) const;
  void Send(v1::Report report) const;
  void Leave();
  void End(const absl::Status& outcome);
  void Describe(v1::JobStatus& status) const;

  const v1::Report::Offer offer_;
  const Runtime& runtime_;
  const std::shared_ptr<Terms> terms_;
  ShardStore store_;
  WorkerTable workers_;
  std::shared_ptr<Connection> leader_;
  Phase phase_ = Phase::kWaiting;
  std::optional<ShardLoader> loader_;
  std::unique_ptr<Shard> shard_;
  BufferPool staging_{0};
  StandbyLink standby_;
  std::optional<std::string> reported_standby_;  // To this leader.
  absl::Status last_loss_;
  bool stopping_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <memory>
#include <optional>
#include <vector>

#include "common/tensor/chunks.h"
#include "server/checkpoint/store.h"
#include "server/event.h"
#include "server/shard/shard.h"
#include "server/shard/worker_table.h"

namespace accrual {

// The server of a shard other than 0. It connects its Shard to the leader and the workers. It drops
// all of its state in memory when its stream to the leader ends.
class Follower : public StateMachine {
 public:
  // `offer` lacks only the holdings. `runtime` must outlive the follower.
  Follower(v1::Report::Offer offer, const Runtime& runtime);

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }

 private:
  struct Incarnation {
    Incarnation(v1::Order::Start order, const v1::Report::Offer& offer, size_t table_memory);

    const v1::Order::Start start;
    const v1::Shard range;
    const BufferPool staging;
    // Until all buffers are here, and the shard takes it. Without tables if they have no room.
    Shard::State state;
    ChunkAssembler assembler;
    std::unique_ptr<Shard> shard;
  };

  void OnLeaderConnected(std::shared_ptr<Connection> leader);
  void OnLeaderLost(const event::LeaderLost& lost);
  void OnInterrupt();
  absl::Status OnWorker(event::Received& received);
  void Lose(PeerStream& stream, const absl::Status& reason);

  absl::Status OnOrder(v1::Order& order);
  absl::Status Load();
  absl::Status Receive(const v1::Order& order);
  void ReportFull(const absl::Status& reason);
  void Begin();
  Shard* shard() const { return current_ ? current_->shard.get() : nullptr; }

  void Send(v1::Report report) const;
  void Forget();
  void End(const absl::Status& outcome);
  void Describe(v1::JobStatus& status) const;

  const v1::Report::Offer offer_;
  const Runtime& runtime_;
  ShardStore store_;
  WorkerTable workers_;
  std::shared_ptr<Connection> leader_;
  std::unique_ptr<Incarnation> current_;
  absl::Status last_loss_;
  bool stopping_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace accrual

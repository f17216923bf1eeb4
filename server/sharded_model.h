#pragma once

#include <absl/status/status.h>

#include <optional>
#include <vector>

#include "common/chunks.h"
#include "server/accrual.h"
#include "server/arrivals.h"
#include "server/followers.h"

namespace accrual {

// The whole model, as shard 0 sees it: its own accrual, and orders that keep each follower's in
// step. A follower carries out orders in turn, so it has a version by the time it is asked for it.
class ShardedModel {
 public:
  // The references must outlive the model. `buffers` are shard 0's, as Accrual takes them.
  ShardedModel(const Plan& plan, const v1::Graph& graph, std::vector<v1::Shard> shards,
               const Followers& followers, v1::Position position, std::vector<Floats> buffers);

  const Accrual& own() const { return accrual_; }
  const std::vector<v1::Shard>& shards() const { return shards_; }

  // Add requires that no update is due.
  void Add(const Grant& grant, Arrival arrival);
  void Discard(const Arrival& arrival) const;
  // Runs the due updates, unless one has to wait for a follower's part of its norm.
  absl::Status Update();
  void OnSquares(int shard, const v1::Report::Squares& squares);

  // Pins every shard's current version, which Serve and Gather then take.
  void Pin(bool pin);
  int64_t served_version() const { return accrual_.served().version; }
  // Has the followers send their parts to the worker, and returns shard 0's.
  Floats Serve(WorkerId worker, bool whole, bool uncompressed) const;
  // Returns the whole weights once they are here; the first call asks for them.
  std::optional<Floats> Gather();
  absl::Status OnWeights(int shard, const v1::Chunk& chunk);

 private:
  void Settle(const Arrival& arrival, v1::Order::Settle settle) const;
  std::optional<double> TakeNorm();

  const std::vector<v1::Shard> shards_;
  const Followers& followers_;
  Accrual accrual_;
  // By shard.
  std::vector<size_t> block_counts_;
  std::vector<std::vector<double>> squares_;
  // While weights are being gathered; for the followers in turn.
  Floats gathered_;
  std::vector<ChunkAssembler> assemblers_;
};

}  // namespace accrual

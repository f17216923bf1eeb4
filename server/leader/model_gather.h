#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <vector>

#include "server/leader/table_gather.h"

namespace accrual {

// Brings the whole model from the shards to the leader: its buffers, and then its tables. Each call
// returns nothing or false until it is done, and is to be repeated after each event.
class ModelGather {
 public:
  // The references must outlive it.
  ModelGather(const Plan& plan, ShardGroup& shards, TableGather& tables)
      : plan_(plan), shards_(shards), tables_(tables) {}

  // The served version's weights, once its tables are written for that file.
  absl::StatusOr<std::optional<HostBuffer>> Served(std::string_view weights_file);

  // Only one of these two may be used, once training has stopped.

  // Writes the final tables. The buffers are then the weights and any `ema`.
  absl::StatusOr<bool> Final();
  // Gathers all that this checkpoint of one shard would hold.
  absl::StatusOr<bool> State(const CheckpointName& name);

  const std::vector<HostBuffer>& buffers() const { return buffers_; }
  const RowFiles& row_files() const { return row_files_; }

 private:
  // By their index in ParameterStore::Buffers.
  bool Buffers(const std::vector<int>& indices);

  const Plan& plan_;
  ShardGroup& shards_;
  TableGather& tables_;
  std::optional<HostBuffer> served_;
  std::vector<HostBuffer> buffers_;
  RowFiles row_files_;
};

}  // namespace accrual

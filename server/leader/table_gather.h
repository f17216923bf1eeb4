#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "server/leader/shard_group.h"
#include "server/output/table_files.h"

namespace accrual {

// Brings the shards' tables to the leader: their counts, and their rows for its files. Rows come a
// range of buckets at a time, so a table may be far larger than the leader's memory.
class TableGather {
 public:
  // The references must outlive it.
  TableGather(const v1::Graph& graph, ShardGroup& shards, const Runtime& runtime);

  // An error from either is that shard's fault.
  absl::Status OnStats(int shard, const v1::TableStats& stats);
  absl::Status OnBlock(const absl::Cord& block);

  // Asks for the counts now and then.
  void OnTick();
  // By name, in the graph's order.
  std::vector<v1::JobStatus::Table> Describe() const;

  // The next two return nothing until they are done, and are to be called again after each event.

  // Writes the served version's tables, which go with these weights and their file. Returns the
  // weights as WithTableTensors lays them out.
  absl::StatusOr<std::optional<HostBuffer>> Export(std::string_view weights_file,
                                                   const HostBuffer& weights);
  // Writes the current version's rows with their state, for that checkpoint of one shard.
  absl::StatusOr<std::optional<RowFiles>> Join(const CheckpointName& name);

 private:
  // What is done with the rows. Both run in the background.
  struct Sink {
    bool with_state = false;
    std::function<absl::Status(int table, const RowBlocks&)> write;
    std::function<absl::Status()> finish;
  };
  struct Transfer {
    Sink sink;
    std::optional<std::vector<v1::Order::ReadRows>> pieces = {};  // Once the counts are here.
    size_t next = 0;
    int answers_due = 0;
    bool reading = false;
    RowBlocks blocks = {};
    bool writing = false;
    absl::Status status = {};
  };

  void Begin(Sink sink);
  // Returns whether the transfer has ended.
  absl::StatusOr<bool> Advance();
  std::vector<v1::Order::ReadRows> CutPieces(bool with_state) const;
  void InBackground(std::function<absl::Status()> task);

  const v1::Graph& graph_;
  ShardGroup& shards_;
  const Runtime& runtime_;
  std::vector<v1::TableStats> stats_;  // By shard.
  double counted_at_ = -1;
  // Tasks hold it weakly, and their results are dropped once it is gone.
  std::shared_ptr<Transfer> transfer_;
  HostBuffer whole_weights_;
  std::shared_ptr<RowFiles> joined_;
};

}  // namespace accrual

#pragma once

#include <optional>
#include <set>
#include <string>

#include "common/base/disk.h"
#include "proto/graph.pb.h"

namespace accrual {

// best-tables, which rolls back with the job as BestFile does. A version's tables are written
// beside the checkpoints, and return there for as long as a checkpoint names them. It does nothing
// for a graph without files of tables.
class BestTables {
 public:
  // The file of weights for which that version's tables are to be written.
  static std::string AsideName(int64_t version);

  // Returns to the version that the resumed checkpoint names, if that is still there. The
  // references must outlive it.
  BestTables(Disk& disk, const v1::Graph& graph, std::optional<int64_t> checkpointed);

  bool Holds(int64_t version) const;
  // Once that version's tables are written.
  absl::Status Replace(int64_t version);

  void OnCheckpointBegun();
  void OnCheckpointWritten();

 private:
  void RemoveUnnamed();

  Disk& disk_;
  const v1::Graph& graph_;
  std::optional<int64_t> current_;
  bool current_is_best_ = false;  // If not, it is from before a rollback.
  // As the newest checkpoint names it, and the one that is being written.
  std::optional<int64_t> written_;
  std::optional<int64_t> begun_;
  std::set<int64_t> aside_;
};

}  // namespace accrual

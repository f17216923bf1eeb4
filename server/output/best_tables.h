#pragma once

#include <optional>
#include <set>
#include <string>

#include "common/base/disk.h"
#include "proto/graph.pb.h"
#include "server/output/named_bests.h"

namespace accrual {

// best-tables, which rolls back with the job as BestFile does. A version's tables are written
// beside the checkpoints, and return there for as long as they are named. It does nothing
// for a graph without files of tables.
class BestTables {
 public:
  // The file of weights for which that version's tables are to be written.
  static std::string AsideName(int64_t version);

  // Returns to the `wanted` version, if that is still there. The references must outlive it.
  BestTables(Disk& disk, const v1::Graph& graph, const NamedBests& named,
             std::optional<int64_t> wanted);

  bool Holds(int64_t version) const;
  // Before that version's tables are written. Those that an earlier incarnation has left under the
  // same name are then no longer removed, which could happen between two of the new files.
  void Reserve(int64_t version) { aside_.erase(version); }
  // Once they are written.
  absl::Status Replace(int64_t version);

  void RemoveUnnamed();

 private:
  Disk& disk_;
  const v1::Graph& graph_;
  const NamedBests& named_;
  std::optional<int64_t> current_;
  std::set<int64_t> aside_;
};

}  // namespace accrual

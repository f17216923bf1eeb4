#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <set>

#include "common/base/disk.h"
#include "common/tensor/host_buffer.h"
#include "proto/graph.pb.h"

namespace accrual {

// best.safetensors, which rolls back with the job: one that a checkpoint names is kept beside the
// checkpoints until a newer checkpoint names its successor. Files are known by their checksums,
// where 0 is none.
class BestFile {
 public:
  // Where the file with that checksum is kept once it has a successor.
  static std::string KeptName(uint64_t checksum);

  // Returns to the file that the resumed checkpoint names, if that is still there. The references
  // must outlive it.
  BestFile(Disk& disk, const v1::Graph& graph, uint64_t checkpointed,
           std::string_view constants = {});

  // 0 while the best weights are not on the disk.
  uint64_t checksum() const { return unsaved_ ? 0 : current_; }

  // Weights that cannot be written wait in memory for the next Flush.
  absl::Status Replace(HostBuffer weights);
  absl::Status Flush();

  void OnCheckpointBegun();
  void OnCheckpointWritten();

 private:
  void RemoveUnnamed();

  Disk& disk_;
  const v1::Graph& graph_;
  const std::string_view constants_;
  uint64_t current_ = 0;
  // As the newest checkpoint names it, and the one that is being written.
  uint64_t written_;
  uint64_t begun_;
  std::set<uint64_t> kept_;
  HostBuffer unsaved_;
};

}  // namespace accrual

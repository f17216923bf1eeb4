#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <set>

#include "common/base/disk.h"
#include "common/tensor/host_buffer.h"
#include "proto/graph.pb.h"
#include "server/output/named_bests.h"

namespace accrual {

// best.safetensors, which rolls back with the job: one that is still named when it gets a successor
// is kept beside the checkpoints. Files are known by their checksums, where 0 is none.
class BestFile {
 public:
  // Where the file with that checksum is kept once it has a successor.
  static std::string KeptName(uint64_t checksum);

  // Returns to the `wanted` file, if that is still there. The references must outlive it.
  BestFile(Disk& disk, const v1::Graph& graph, const NamedBests& named, uint64_t wanted,
           std::string_view constants = {});

  // 0 while the best weights are not on the disk.
  uint64_t checksum() const { return unsaved_ ? 0 : current_; }

  // Weights that cannot be written wait in memory for the next Flush.
  absl::Status Replace(HostBuffer weights);
  absl::Status Flush();

  void RemoveUnnamed();

 private:
  bool MoveAside(uint64_t checksum);

  Disk& disk_;
  const v1::Graph& graph_;
  const NamedBests& named_;
  const std::string_view constants_;
  uint64_t current_ = 0;
  std::set<uint64_t> kept_;
  HostBuffer unsaved_;
};

}  // namespace accrual

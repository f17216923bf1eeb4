#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string_view>

#include "server/checkpoint/file.h"

namespace accrual {

inline constexpr std::string_view kFaultsFile = "checkpoints/faults.json";

// What a run's audits have found, and the checkpoints that hold a faulty worker's work. It
// is a file of its own, since no rollback may undo it.
class FaultLog {
 public:
  // Empty if the folder has none.
  static absl::StatusOr<FaultLog> Read(const Disk& disk);

  // It counts from now on, even if it cannot be written.
  absl::Status Add(Disk& disk, v1::Faults::Fault fault);
  // Tries again, if that has failed.
  absl::Status Flush(Disk& disk);

  const auto& faults() const { return faults_.faults(); }
  bool Bars(uint64_t process) const;
  // Whether the state of that incarnation and version may hold a faulty worker's work.
  bool Voids(const CheckpointId& id) const;

 private:
  v1::Faults faults_;
  bool unwritten_ = false;
};

}  // namespace accrual

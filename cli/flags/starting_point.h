#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "cli/flags/job_flags.h"
#include "cli/flags/server_flags.h"
#include "server/checkpoint/file.h"

namespace accrual {

// If neither field is set, the folder's run is resumed.
struct StartingPoint {
  Bytes constants = {};  // Those of the origin.
  bool finished = false;
  std::optional<Checkpoint> origin = {};  // Of a new run.
};

// Decides what the job does in its output folder, and changes nothing there. If the job has no
// slots, it gets those of the run that it continues, or else `default_slots`. The graph of
// `model.onnx` is built here, since a stored run keeps its own reading of the file.
absl::StatusOr<StartingPoint> FindStartingPoint(const ServingFlags& flags, const Disk& disk,
                                                int default_slots, CheckedJob& job);

// The weights and rows that a new run starts from, unless it resumes from another.
absl::StatusOr<Checkpoint> InitialModel(const CheckedJob& job);
// Reads all of that.
absl::Status CheckInitialModel(const CheckedJob& job);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include "common/job.h"
#include "proto/graph.pb.h"

namespace accrual {

// Infers every shape and places every parameter. An error points at the layer's line.
absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file);

}  // namespace accrual

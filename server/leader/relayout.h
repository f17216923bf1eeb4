// Moves an external model's tensors between the flat buffer and the constants.
#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>
#include <string_view>

#include "server/checkpoint/file.h"

namespace accrual {

// In both, `whole` holds all shards' parts, and `constants` are those of its graph.

// Moves those constants into the flat buffer. The others keep their place in the file.
absl::Status MoveIntoBuffer(const std::set<std::string>& names, std::string_view constants,
                            Checkpoint& whole);

// Lays the checkpoint out as `graph`, which has the same tensors. Returns the new constants, and
// gives the graph their contents and offsets.
std::string CarryOver(std::string_view constants, Checkpoint& whole, v1::Graph& graph);

}  // namespace accrual

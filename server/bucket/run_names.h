// What a file's name, from the output folder, tells about it.
#pragma once

#include <optional>
#include <string_view>

#include "server/checkpoint/file.h"

namespace accrual {

// Empty for any other file, and for a checkpoint's rows.
std::optional<CheckpointName> CheckpointOf(std::string_view name);
bool IsRowFile(std::string_view name);

// Whether no later holder of the shard writes that name again.
bool IsUniqueName(std::string_view name);

// The shard that writes it. Empty if no run does.
std::optional<int> WriterOf(std::string_view name);

}  // namespace accrual

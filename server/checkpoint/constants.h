// The file of an external model's constants, which all of a run's checkpoints share.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "common/base/disk.h"
#include "proto/graph.pb.h"

namespace accrual {

inline constexpr std::string_view kConstantsFile = "checkpoints/constants.bin";

// The bytes up to the end of the graph's last constant.
size_t ConstantsSize(const v1::Graph& graph);

// Whether `constants` has the values that the graph describes.
bool HoldsConstants(std::string_view constants, const v1::Graph& graph);

// Checks them too. Empty if the graph has none.
absl::StatusOr<Bytes> ReadConstants(const Disk& disk, const v1::Graph& graph);

}  // namespace accrual

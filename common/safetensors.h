// A graph's parameters as a safetensors file of float32 tensors.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "common/disk.h"
#include "common/floats.h"
#include "proto/graph.pb.h"

namespace accrual {

// Equal weights give equal bytes.
absl::Status SaveWeights(Disk& disk, std::string_view name, const v1::Graph& graph,
                         const Floats& weights);

// The file must hold exactly the graph's parameters; the error lists every difference.
absl::StatusOr<Floats> LoadWeights(const std::filesystem::path& path, const v1::Graph& graph);

}  // namespace accrual

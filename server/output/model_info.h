// What a model needs besides its job and its weights: the graph that came from an ONNX file, and
// what was learned from the training data. With it, a run's folder is usable without either.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "common/base/disk.h"
#include "proto/checkpoint.pb.h"

namespace accrual {

inline constexpr std::string_view kModelInfoFile = "model-info.json";

// Writes nothing if the job says it all, or the file is there.
absl::Status WriteModelInfo(Disk& disk, const v1::Job& job, const v1::Graph& graph,
                            const v1::Preprocessing& preprocessing);

// That of the run's newest checkpoint, if one can be read.
std::optional<v1::Preprocessing> StoredPreprocessing(const Disk& disk);

// It has a graph only if the job has `model.onnx`.
absl::StatusOr<v1::ModelInfo> ReadModelInfo(const Disk& disk, const v1::Job& job);

}  // namespace accrual

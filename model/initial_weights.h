#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "common/job/job.h"
#include "common/tensor/host_buffer.h"
#include "model/onnx/import.h"
#include "proto/graph.pb.h"

namespace accrual {

// Whether `model.init_except` names each parameter, and then each table.
absl::StatusOr<std::vector<bool>> SkippedByInit(const JobFile& file, v1::Graph graph);

// Version 0: the ONNX file's weights or else a draw from the job's seed, and over those the tensors
// of `model.init`.
absl::StatusOr<HostBuffer> InitialWeights(const JobFile& file, const v1::Graph& graph,
                                          OnnxReading reading = OnnxReading::kStrict);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include "common/floats.h"
#include "common/job.h"
#include "proto/graph.pb.h"
#include "worker/onnx/reading.h"

namespace accrual {

// Version 0: the ONNX file's weights or else a draw from the job's seed, and over those the tensors
// of `model.init`.
absl::StatusOr<Floats> InitialWeights(const JobFile& file, const v1::Graph& graph,
                                      OnnxReading reading = OnnxReading::kStrict);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/job/job.h"
#include "model/onnx/import.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

// The job's model, from its layers or its ONNX file, checked against the rest of the job. An error
// points at the key's line.
absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file,
                                     std::vector<std::string>* warnings = nullptr,
                                     OnnxReading reading = OnnxReading::kStrict);

// The same for a job that FollowsColumns, and for any other, which ignores them.
absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file, const v1::Preprocessing& columns,
                                     std::vector<std::string>* warnings = nullptr);

// Says for each parameter whether the patterns pick it. A pattern is a glob for a tensor's name, or
// for the part before one of its dots. With a leading '!' it removes what it matches, from all
// tensors if it is the first. A pattern that matches nothing is an error.
absl::StatusOr<std::vector<bool>> PickTensors(
    const v1::Graph& graph, const google::protobuf::RepeatedPtrField<std::string>& patterns);

}  // namespace accrual

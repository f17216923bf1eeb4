// An external model, which the server learns of from its workers.
#pragma once

#include <absl/status/statusor.h>

#include "proto/graph.pb.h"
#include "proto/wire.pb.h"
#include "server/schedule/shard_layout.h"

namespace accrual {

using Tensors = google::protobuf::RepeatedPtrField<v1::Parameter>;
using Tables = google::protobuf::RepeatedPtrField<v1::Table>;

// Those of the flat buffer, and the constants.
Tensors TensorsOf(const v1::Graph& graph);

// Places a worker's tensors in a flat buffer, or among the constants if they have a content. The
// result does not depend on their order, nor on that of the tables, whose tensors are not among
// them.
absl::StatusOr<v1::Graph> LayOut(const Tensors& tensors, const Tables& tables, const v1::Job& job);

// Both graphs are from LayOut, and may differ in what they keep as constants. The error lists the
// differences.
absl::Status CheckSameTensors(const v1::Graph& theirs, const v1::Graph& expected,
                              bool compare_frozen);

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <string>

#include "proto/graph.pb.h"
#include "proto/job.pb.h"

namespace accrual {

// Completes the settings of the graph's tables. Those in the job's `tables` win over a table's own,
// key by key, and one without an optimizer gets the nearest to the job's. Fails if the job names a
// table that the graph lacks, or has an update rule that tables cannot follow.
absl::Status ResolveTables(const v1::Job& job, v1::Graph& graph);

// For messages, as in "ids" or "ids (column user)".
std::string DescribeTable(const v1::Table& table);

}  // namespace accrual

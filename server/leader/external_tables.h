// The tables of an external model. One with a `tensor` may also be trained as that dense tensor.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "proto/graph.pb.h"
#include "proto/wire.pb.h"

namespace accrual {

struct WorkerLayout {
  v1::Graph graph;
  // For the log: why a tensor that could be a table is none.
  std::vector<std::string> notes = {};
};

// Lays out a worker's tensors and tables. A tensor is a table if it is one in `stored`, or without
// that if a table follows the same rule.
absl::StatusOr<WorkerLayout> LayOutWorker(const v1::Ready& ready, const v1::Job& job,
                                          const v1::Graph* stored);

// Both graphs are laid out. The error names the first table that differs.
absl::Status CheckWorkerTables(const v1::Graph& theirs, const v1::Graph& expected,
                               bool compare_settings);

// Of the first values of all tables that stand for a tensor.
size_t InitialRowsSize(const v1::Graph& graph);
absl::Status CheckInitialRows(std::string_view rows, const v1::Graph& graph);

}  // namespace accrual

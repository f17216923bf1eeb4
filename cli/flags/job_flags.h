// What the commands that read a job share.
#pragma once

#include <absl/status/statusor.h>

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "common/job/job.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

struct JobFlags {
  std::string path;
  std::vector<std::string> overrides;

  // Without a path, the job is external.
  void AddTo(CLI::App& app, bool needs_path = true);
};

struct CheckedJob {
  JobFile file;
  v1::Graph graph;
};

// Checks all but the data and model.init, and logs the job's warnings. An external model has no
// graph yet. A server skips an ONNX file: a follower needs none, and FindStartingPoint reads it.
absl::StatusOr<CheckedJob> LoadAndCheck(const JobFlags& flags, bool skip_onnx = false);

// Builds the graph of a job that FollowsColumns, which LoadAndCheck cannot, and logs its warnings.
absl::Status FollowColumns(const v1::Preprocessing& columns, CheckedJob& job);

// As in "lenet5: 61,706 parameters; bsp; global batch 128 (2 slots x 64)".
std::string DescribeJob(const v1::Job& job, const v1::Graph& graph);

}  // namespace accrual

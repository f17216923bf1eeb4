#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <optional>

#include "common/job/preprocessing.h"
#include "common/store/input_files.h"
#include "data/dataset.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

struct JobData {
  Dataset train;
  std::optional<Dataset> validation;
  v1::Preprocessing preprocessing;
  v1::Graph made_graph = {};  // What `make_graph` gave.
};

struct JobDataOptions {
  // The run's Preprocessing.version.
  int version = kPreprocessingVersion;
  // See Welcome.
  v1::Preprocessing trained_with = {};
  // For a job that FollowsColumns, in place of its graph.
  std::function<absl::StatusOr<v1::Graph>(const v1::Preprocessing&)> make_graph = {};
  InputFiles files = {};
};

using DataRoot = std::optional<std::filesystem::path>;

// Relative paths start at `root` if given, else at the job's.
absl::StatusOr<JobData> LoadJobData(const v1::Job& job, const v1::Graph& given_graph,
                                    const DataRoot& root, const JobDataOptions& how = {});

// The next two are for a trained model, and what it has learned from its training data.

// The job must have validation data.
absl::StatusOr<Dataset> LoadValidation(const v1::Job& job, const v1::Graph& graph,
                                       const v1::Preprocessing& preprocessing,
                                       const DataRoot& root);
// Relative paths start at the working folder.
absl::StatusOr<Dataset> LoadOtherData(const v1::Job& job, const v1::Graph& graph,
                                      const v1::Preprocessing& preprocessing,
                                      const v1::Data::Source& source, bool labelled);

}  // namespace accrual

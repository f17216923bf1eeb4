#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "proto/graph.pb.h"
#include "proto/wire.pb.h"
#include "worker/data/array.h"

namespace accrual {

using Rows = std::span<const uint32_t>;

// Examples that have been checked against the model. Immutable, so threads may share it.
class Dataset {
 public:
  // input = (raw * scale - mean) / std, as one multiplication and one addition.
  struct Scaling {
    float factor;
    float shift;
  };

  // Without `labels`, it serves for predictions only.
  static absl::StatusOr<Dataset> Load(const v1::Job& job, const v1::Graph& graph,
                                      const std::filesystem::path& features,
                                      const std::optional<std::filesystem::path>& labels);

  int64_t rows() const { return features_.rows(); }
  int64_t feature_count() const { return feature_count_; }
  int64_t target_count() const { return target_count_; }

  const Array& features() const { return features_; }
  const std::optional<Array>& labels() const { return labels_; }
  std::span<const Scaling> scalings() const { return scalings_; }

  // Reads all of the data.
  v1::DataInfo Describe() const;

  // Writes the rows' scaled features, in PyTorch's order, and their targets.
  void Gather(Rows rows, float* features, float* targets) const;

 private:
  Dataset() = default;

  Array features_;
  std::optional<Array> labels_;
  int64_t feature_count_ = 0;
  int64_t target_count_ = 0;
  std::vector<Scaling> scalings_;  // One for all, or one for each channel.
};

// `split` is "train" or "validation". Relative paths start at `root` if given, else at the job's.
absl::StatusOr<Dataset> LoadSplit(const v1::Job& job, const v1::Graph& graph,
                                  std::string_view split,
                                  const std::optional<std::filesystem::path>& root);

struct JobData {
  Dataset train;
  std::optional<Dataset> validation;
};

absl::StatusOr<JobData> LoadJobData(const v1::Job& job, const v1::Graph& graph,
                                    const std::optional<std::filesystem::path>& root);

}  // namespace accrual

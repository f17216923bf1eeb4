// What `eval`, `predict` and `export` share.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <optional>

#include "cli/flags/bucket_flags.h"
#include "cli/flags/device_flags.h"
#include "common/tensor/rows.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"
#include "worker/replica.h"

namespace accrual {

struct ModelFlags {
  std::filesystem::path folder;
  bool best = false;
  std::optional<int64_t> checkpoint;  // Its update. Only `export` has this flag.
  BucketOptions bucket = ReadersBucketOptions();
  DeviceFlags device;

  // Without the device's flags.
  void AddTo(CLI::App& app);
};

struct TrainedModel {
  v1::Job job;
  v1::Graph graph;
  v1::Preprocessing preprocessing;
  HostBuffer weights;
  RowSet tables = {};
};

absl::StatusOr<TrainedModel> LoadTrainedModel(const ModelFlags& flags);

// Writes what model.safetensors holds, or would hold, for any model: also an external one. Its
// tables go beside the file, as TablesFolderOf says.
absl::Status SaveTrainedWeights(const ModelFlags& flags, const std::filesystem::path& file);

// Calls `pass` with a replica that is prepared for all of the data set's rows, and the weights.
absl::Status RunOverDataset(const ModelFlags& flags, const TrainedModel& model,
                            const Dataset& dataset,
                            const std::function<absl::Status(Replica&, Buffer&)>& pass);

}  // namespace accrual

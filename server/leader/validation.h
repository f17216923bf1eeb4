#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"

namespace accrual {

// Gathers the answers of one validation into its score. The result does not depend on their order.
class Validation {
 public:
  // `job` must outlive it.
  Validation(const v1::Job& job, int slices, bool ends_epoch)
      : job_(job), ends_epoch_(ends_epoch), scores_(slices), outputs_(slices) {}

  bool ends_epoch() const { return ends_epoch_; }

  // Whether a worker has asked for the job's end.
  bool stops() const { return stops_; }
  void Stop() { stops_ = true; }

  // An error ends the job.
  absl::Status AddSlice(int slice, v1::Score score, std::string outputs);

  // The rest requires all slices. An external job's outputs then go to one worker.
  bool needs_scoring() const;
  const std::vector<std::string>& outputs() const { return outputs_; }
  void AddScoring(const v1::Trailer& trailer);

  // Requires that it needs no scoring.
  v1::Score Total() const;

 private:
  const v1::Job& job_;
  const bool ends_epoch_;
  std::vector<v1::Score> scores_;
  std::vector<std::string> outputs_;
  bool stops_ = false;
  size_t output_bytes_ = 0;
  int slices_with_outputs_ = 0;
  int slices_without_outputs_ = 0;
  std::optional<v1::Score> scoring_;
};

}  // namespace accrual

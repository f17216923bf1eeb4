#include "server/leader/model_gather.h"

#include <numeric>

#include "common/base/status.h"
#include "server/output/run_folder.h"

namespace accrual {

absl::StatusOr<std::optional<HostBuffer>> ModelGather::Served(std::string_view weights_file) {
  if (!served_) served_ = shards_.Gather();
  if (!served_) return std::nullopt;
  ASSIGN_OR_RETURN(std::optional<HostBuffer> whole, tables_.Export(weights_file, *served_));
  if (whole) served_.reset();
  return whole;
}

absl::StatusOr<bool> ModelGather::Final() {
  if (!(plan_.job().has_ema() ? Buffers({0, StateBuffers(plan_)}) : Buffers({0}))) return false;
  ASSIGN_OR_RETURN(const std::optional<HostBuffer> whole,
                   tables_.Export(kModelFile, buffers_.front()));
  if (whole) buffers_.front() = *whole;
  return whole.has_value();
}

absl::StatusOr<bool> ModelGather::State(const CheckpointName& name) {
  std::vector<int> all(1 + StateBuffers(plan_));
  std::iota(all.begin(), all.end(), 0);
  if (!Buffers(all)) return false;
  ASSIGN_OR_RETURN(const std::optional<RowFiles> rows, tables_.Join(name));
  if (rows) row_files_ = *rows;
  return rows.has_value();
}

bool ModelGather::Buffers(const std::vector<int>& indices) {
  while (buffers_.size() < indices.size()) {
    std::optional<HostBuffer> next = shards_.Gather(indices[buffers_.size()]);
    if (!next) return false;
    buffers_.push_back(*std::move(next));
  }
  return true;
}

}  // namespace accrual

#include "worker/engine.h"

#include "common/device_memory.h"

namespace accrual {

std::vector<const Dataset*> Workload::datasets() const {
  std::vector<const Dataset*> all = {&data.train};
  if (data.validation) all.push_back(&*data.validation);
  return all;
}

const Dataset& Workload::DataFor(const v1::Lease& lease) const {
  return lease.kind() != v1::Lease::TRAIN && data.validation ? *data.validation : data.train;
}

LeaseResult MakeResult(const v1::Lease& lease, const std::vector<Outcome>& outcomes, Floats sum) {
  v1::Trailer trailer;
  trailer.set_lease(lease.id());
  for (const auto& [totals, stats] : outcomes) {
    trailer.set_loss(trailer.loss() + totals.loss.loss);
    trailer.set_correct(trailer.correct() + totals.loss.correct);
    if (totals.non_finite != 0) trailer.set_non_finite(true);
    v1::DeviceMemory memory;
    memory.set_peak_bytes(stats.peak_bytes);
    memory.set_evictions(stats.evictions);
    memory.set_bytes_uploaded(stats.bytes_uploaded);
    memory.set_bytes_downloaded(stats.bytes_downloaded);
    AddDeviceMemory(memory, *trailer.mutable_device_memory());
  }
  return {trailer, trailer.non_finite() ? Floats() : std::move(sum)};
}

void ServeAndReport(const std::function<absl::Status()>& serve, const Engine::Callback& callback) {
  absl::Status status;
  try {
    status = serve();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory; lower training.batch_size");
  }
  if (!status.ok() && !absl::IsCancelled(status)) callback(status);
}

}  // namespace accrual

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

absl::StatusOr<Floats> AssignmentTimer::Await(ArrivingWeights& weights, size_t count) {
  Floats buffer = Timed(pull_, [&] { return weights.Await(count); });
  if (!buffer) return absl::CancelledError("the weights never came");
  return buffer;
}

v1::Timing AssignmentTimer::Stop(double data_seconds) const {
  v1::Timing timing;
  timing.set_lane(lane_);
  timing.set_start(static_cast<float>(start_));
  timing.set_data(static_cast<float>(data_seconds));
  timing.set_pull(static_cast<float>(pull_));
  timing.set_compute(static_cast<float>(since_lease_.seconds() - start_ - data_seconds - pull_));
  return timing;
}

LeaseResult MakeResult(const v1::Lease& lease, const std::vector<Outcome>& outcomes, Floats sum) {
  LeaseResult result{{}, std::move(sum)};
  v1::Trailer& trailer = result.trailer;
  trailer.set_lease(lease.id());
  for (const auto& [totals, stats, timing, weight, ranked] : outcomes) {
    if (weight) trailer.add_weights(*weight);
    result.ranked.insert(result.ranked.end(), ranked.begin(), ranked.end());
    trailer.set_loss(trailer.loss() + totals.loss.loss);
    trailer.set_correct(trailer.correct() + totals.loss.correct);
    if (totals.non_finite != 0) trailer.set_non_finite(true);
    if (timing) *trailer.add_timings() = *timing;
    v1::DeviceMemory memory;
    memory.set_peak_bytes(stats.peak_bytes);
    memory.set_evictions(stats.evictions);
    memory.set_bytes_uploaded(stats.bytes_uploaded);
    memory.set_bytes_downloaded(stats.bytes_downloaded);
    AddDeviceMemory(memory, *trailer.mutable_device_memory());
  }
  return result;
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

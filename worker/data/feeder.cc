#include "worker/data/feeder.h"

#include "common/status.h"

namespace accrual {

Feeder::Stage::Stage(size_t feature_count, size_t target_count, Device& device, BufferCache& cache)
    : host_features(device.AllocateHost(feature_count)),
      host_targets(device.AllocateHost(target_count)),
      features(cache, feature_count * sizeof(float)),
      targets(cache, target_count * sizeof(float)) {}

absl::Status Feeder::Stage::Release() {
  RETURN_IF_ERROR(features.Release());
  return targets.Release();
}

Feeder::Feeder(const Dataset& like, int64_t batch_size, Device& device, BufferCache& cache)
    : batch_size_(batch_size),
      stages_{
          Stage(batch_size * like.feature_count(), batch_size * like.target_count(), device, cache),
          Stage(batch_size * like.feature_count(), batch_size * like.target_count(), device,
                cache)},
      thread_(&Feeder::GatherAhead, this) {}

Feeder::~Feeder() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

absl::Status Feeder::Start(const Dataset& dataset, Rows rows) {
  Stop();
  dataset_ = &dataset;
  rest_ = rows;
  next_stage_ = 0;
  RETURN_IF_ERROR(stages_[0].Release());
  GatherNext();
  return absl::OkStatus();
}

absl::StatusOr<Batch> Feeder::Next() {
  AwaitGather();
  const size_t size = NextRows().size();
  Stage& stage = stages_[next_stage_];
  RETURN_IF_ERROR(stage.features.Borrow(stage.host_features.data(),
                                        size * dataset_->feature_count() * sizeof(float)));
  RETURN_IF_ERROR(stage.targets.Borrow(stage.host_targets.data(),
                                       size * dataset_->target_count() * sizeof(float)));
  rest_ = rest_.subspan(size);
  next_stage_ = 1 - next_stage_;
  if (has_next()) {
    RETURN_IF_ERROR(stages_[next_stage_].Release());
    {
      const std::lock_guard lock(mutex_);
      gathering_ = true;
    }
    changed_.notify_all();
  }
  return Batch{static_cast<int64_t>(size), &stage.features, &stage.targets};
}

void Feeder::Stop() {
  AwaitGather();
  rest_ = {};
}

void Feeder::GatherNext() {
  const Stage& stage = stages_[next_stage_];
  dataset_->Gather(NextRows(), stage.host_features.data(), stage.host_targets.data());
}

void Feeder::AwaitGather() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !gathering_; });
}

void Feeder::GatherAhead() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return gathering_ || closing_; });
    if (closing_) return;
    lock.unlock();
    GatherNext();
    lock.lock();
    gathering_ = false;
    changed_.notify_all();
  }
}

}  // namespace accrual

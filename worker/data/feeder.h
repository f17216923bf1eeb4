#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "worker/data/dataset.h"

namespace accrual {

struct Batch {
  int64_t size = 0;
  Buffer* features = nullptr;
  Buffer* targets = nullptr;
};

// Cuts rows into minibatches, and prepares each on its own thread while the one before it trains.
class Feeder {
 public:
  // Every data set that it is given must have `like`'s columns.
  Feeder(const Dataset& like, int64_t batch_size, Device& device, BufferCache& cache);
  ~Feeder();

  // Prepares the first minibatch. Both arguments must live until the last one has been taken, or
  // until Stop.
  absl::Status Start(const Dataset& dataset, Rows rows);
  bool has_next() const { return !rest_.empty(); }
  // The batch is valid until the next call.
  absl::StatusOr<Batch> Next();
  void Stop();

 private:
  struct Stage {
    Stage(size_t feature_count, size_t target_count, Device& device, BufferCache& cache);
    absl::Status Release();

    Floats host_features;
    Floats host_targets;
    Buffer features;
    Buffer targets;
  };

  Rows NextRows() const { return rest_.first(std::min(rest_.size(), batch_size_)); }
  void GatherNext();
  void AwaitGather();
  void GatherAhead();

  const size_t batch_size_;
  std::array<Stage, 2> stages_;
  // While `gathering_`, the thread reads these three, and the owner leaves them alone.
  const Dataset* dataset_ = nullptr;
  Rows rest_;
  size_t next_stage_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool gathering_ = false;  // Guarded by mutex_.
  bool closing_ = false;    // Guarded by mutex_.
  std::thread thread_;
};

}  // namespace accrual

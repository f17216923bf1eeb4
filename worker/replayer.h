#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <memory>
#include <vector>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"

namespace accrual {

// Has the device replay steps that repeat, as long as all of their buffers stay where they are.
class Replayer {
 public:
  Replayer(Device& device, BufferCache& cache)
      : device_(device), cache_(cache), enabled_(device.NewRecording() != nullptr) {}

  bool enabled() const { return enabled_; }

  // `uses` is the whole effect of `step` on the cache, and with `batch` decides all that it does.
  absl::Status Run(int64_t batch, const std::vector<Use>& uses,
                   absl::FunctionRef<absl::Status()> step);

 private:
  using Key = std::pair<int64_t, std::vector<std::pair<const Buffer*, Access>>>;

  Device& device_;
  BufferCache& cache_;
  const bool enabled_;
  uint64_t generation_ = 0;  // Of the cache, when the recordings were made.
  std::map<Key, std::unique_ptr<Recording>> recordings_;
};

}  // namespace accrual

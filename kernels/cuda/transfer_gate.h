#pragma once

#include <absl/cleanup/cleanup.h>

#include <condition_variable>
#include <mutex>

namespace accrual::cuda {

// Keeps allocating and freeing apart from NCCL's transfers. Either may wait for the kernels of all
// peer GPUs while it keeps other threads from launching, and so come between the two halves of a
// transfer for ever. A waiting allocation never holds a transfer up, for the same reason.
class TransferGate {
 public:
  // Lasts as long as the result.
  [[nodiscard]] auto Transfer() {
    const std::lock_guard lock(mutex_);
    ++transfers_;
    return absl::Cleanup([this] {
      const std::lock_guard inner(mutex_);
      if (--transfers_ == 0) idle_.notify_all();
    });
  }

  [[nodiscard]] std::unique_lock<std::mutex> Allocation() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return transfers_ == 0; });
    return lock;
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  int transfers_ = 0;  // Guarded by mutex_.
};

}  // namespace accrual::cuda

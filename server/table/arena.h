#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

namespace accrual {

// Memory for rows, which is only freed as a whole. It lies in huge pages where the kernel allows,
// since a lookup in small ones also misses the address cache. Thread-safe.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Throws std::bad_alloc.
  float* Allocate(size_t floats);

 private:
  std::mutex mutex_;  // Guards the rest.
  std::vector<std::span<float>> regions_;
  std::span<float> free_;
};

}  // namespace accrual

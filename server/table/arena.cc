#include "server/table/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace accrual {
namespace {

// Each region has twice the size of the one before, within these.
constexpr size_t kFirstRegionFloats = size_t{1} << 16;
constexpr size_t kLargestRegionFloats = size_t{1} << 24;

}  // namespace

Arena::~Arena() {
  for (const std::span<float> region : regions_) munmap(region.data(), region.size_bytes());
}

float* Arena::Allocate(size_t floats) {
  const std::lock_guard lock(mutex_);
  if (free_.size() < floats) {
    const size_t usual = regions_.empty()
                             ? kFirstRegionFloats
                             : std::min(2 * regions_.back().size(), kLargestRegionFloats);
    const size_t size = std::max(floats, usual);
    void* memory = mmap(nullptr, size * sizeof(float), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, size * sizeof(float), MADV_HUGEPAGE);
    free_ = regions_.emplace_back(static_cast<float*>(memory), size);
  }
  float* taken = free_.data();
  free_ = free_.subspan(floats);
  return taken;
}

}  // namespace accrual

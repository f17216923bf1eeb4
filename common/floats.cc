#include "common/floats.h"

#include <algorithm>
#include <new>

namespace accrual {

Floats Floats::Allocate(size_t size) {
  constexpr std::align_val_t kAlignment{64};
  auto* data = static_cast<float*>(::operator new(size * sizeof(float), kAlignment));
  return {{data, [](float* memory) { ::operator delete(memory, kAlignment); }}, size};
}

Floats Floats::Filled(size_t size, float value) {
  Floats floats = Allocate(size);
  std::ranges::fill(floats.span(), value);
  return floats;
}

Floats Floats::Copy() const {
  Floats copy = Allocate(size_);
  std::ranges::copy(span(), copy.data());
  return copy;
}

Floats FloatPool::Acquire() {
  Floats buffer;
  {
    const std::lock_guard lock(shelf_->mutex);
    if (!shelf_->buffers.empty()) {
      buffer = std::move(shelf_->buffers.back());
      shelf_->buffers.pop_back();
    }
  }
  if (!buffer) buffer = allocator_(size_);
  const auto give_back = [shelf = shelf_, buffer](float*) {
    const std::lock_guard lock(shelf->mutex);
    shelf->buffers.push_back(buffer);
  };
  return {{buffer.data(), give_back}, size_};
}

}  // namespace accrual

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

namespace accrual {

// A shared handle to a flat float32 buffer in host memory.
class Floats {
 public:
  Floats() = default;
  Floats(std::shared_ptr<float[]> data, size_t size) : data_(std::move(data)), size_(size) {}

  // Aligned to a cache line, and not initialised.
  static Floats Allocate(size_t size);
  static Floats Filled(size_t size, float value);

  // Shares the memory of the elements [begin, end).
  Floats Slice(size_t begin, size_t end) const { return {{data_, data() + begin}, end - begin}; }
  Floats Copy() const;

  float* data() const { return data_.get(); }
  size_t size() const { return size_; }
  std::span<float> span() const { return {data(), size_}; }
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(data()), size_ * sizeof(float)};
  }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  std::shared_ptr<float[]> data_;
  size_t size_ = 0;
};

// Recycles buffers of one size, since a fresh one costs a page fault every 4 KiB. Thread-safe.
// A buffer comes back when its last handle goes, and may outlive the pool.
class FloatPool {
 public:
  using Allocator = std::function<Floats(size_t)>;

  explicit FloatPool(size_t size, Allocator allocator = Floats::Allocate)
      : size_(size), allocator_(std::move(allocator)) {}

  // The content is unspecified.
  Floats Acquire();

 private:
  struct Shelf {
    std::mutex mutex;
    std::vector<Floats> buffers;
  };

  size_t size_;
  Allocator allocator_;
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

}  // namespace accrual

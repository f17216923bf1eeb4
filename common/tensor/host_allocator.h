#pragma once

#include <memory>

#include "common/tensor/host_buffer.h"

namespace accrual {

// Provides host memory that a device copies at full speed. None of it may outlive the device.
class HostAllocator {
 public:
  virtual ~HostAllocator() = default;

  virtual HostBuffer AllocateHost(size_t count) = 0;
  // Makes the pages of a mapped file such memory if it can; otherwise copies are slower. Returns
  // the handle to keep in place of `pages`.
  virtual std::shared_ptr<char> PinHost(std::shared_ptr<char> pages, size_t /*bytes*/,
                                        bool /*writable*/, int /*descriptor*/) {
    return pages;
  }
};

}  // namespace accrual

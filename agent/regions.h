#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "common/base/files.h"
#include "common/tensor/host_allocator.h"

namespace accrual {

// A mapped file, which a script can map too.
struct Region {
  int64_t id = 0;
  FileDescriptor file;
  std::shared_ptr<char> pages;
  size_t bytes = 0;
  bool writable = false;
};

// Provides all memory that the agent shares with its scripts, and knows which region holds a
// buffer. Thread-safe.
class Regions : public HostAllocator {
 public:
  // Full of zeros. It takes no room in /dev/shm, of which a container has little.
  HostBuffer AllocateHost(size_t count) override;
  std::shared_ptr<char> PinHost(std::shared_ptr<char> pages, size_t bytes, bool writable,
                                int descriptor) override;

  // `buffer` must have come through one of those.
  std::shared_ptr<const Region> Find(const HostBuffer& buffer);

 private:
  std::shared_ptr<char> Add(std::shared_ptr<char> pages, size_t bytes, bool writable,
                            int descriptor);

  std::mutex mutex_;  // Guards the rest.
  int64_t next_id_ = 1;
  std::map<const char*, std::weak_ptr<const Region>> by_address_;
};

}  // namespace accrual

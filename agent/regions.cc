#include "agent/regions.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace accrual {

HostBuffer Regions::AllocateHost(size_t count) {
  const size_t bytes = count * sizeof(float);
  const FileDescriptor file(memfd_create("accrual", MFD_CLOEXEC));
  if (!file.valid() || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0)
    throw std::bad_alloc();
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<char> pages =
      Add({static_cast<char*>(memory), [bytes](char* start) { munmap(start, bytes); }}, bytes,
          /*writable=*/true, file.get());
  return {{pages, static_cast<float*>(memory)}, count};
}

std::shared_ptr<char> Regions::PinHost(std::shared_ptr<char> pages, size_t bytes, bool writable,
                                       int descriptor) {
  // A buffer that is shared with a server takes the place of one that went through gRPC, whose
  // freed memory would otherwise stay with the process.
  malloc_trim(0);
  return Add(std::move(pages), bytes, writable, descriptor);
}

std::shared_ptr<char> Regions::Add(std::shared_ptr<char> pages, size_t bytes, bool writable,
                                   int descriptor) {
  FileDescriptor file(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!file.valid()) throw std::bad_alloc();
  const std::lock_guard lock(mutex_);
  const auto region = std::make_shared<const Region>(next_id_++, std::move(file), std::move(pages),
                                                     bytes, writable);
  std::erase_if(by_address_, [](const auto& entry) { return entry.second.expired(); });
  by_address_[region->pages.get()] = region;
  return {region, region->pages.get()};
}

std::shared_ptr<const Region> Regions::Find(const HostBuffer& buffer) {
  const std::lock_guard lock(mutex_);
  return std::prev(by_address_.upper_bound(buffer.bytes().data()))->second.lock();
}

}  // namespace accrual

#include "common/tensor/shared_file.h"

#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr const char* kFolder = "/dev/shm";
constexpr size_t kKeyBytes = 16;
constexpr size_t kHeaderBytes = 4096;  // The key, and then the floats on a page of their own.

absl::StatusOr<std::shared_ptr<char>> Map(const FileDescriptor& file, size_t bytes, bool writable,
                                          HostAllocator* allocator) {
  void* memory = mmap(nullptr, bytes, PROT_READ | (writable ? PROT_WRITE : 0),
                      MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (memory == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat(FileError(kFolder, "map it").message(), "; use --transport grpc"));
  }
  const std::shared_ptr<char> pages(static_cast<char*>(memory),
                                    [bytes](char* start) { munmap(start, bytes); });
  return allocator != nullptr ? allocator->PinHost(pages, bytes, writable, file.get()) : pages;
}

// Containers that share only their processes count as separate hosts, whose link may be shaped,
// filtered or encrypted for a reason.
bool SharesNetworkWith(int process) {
  std::error_code ignored;
  return std::filesystem::equivalent("/proc/self/ns/net",
                                     absl::StrCat("/proc/", process, "/ns/net"), ignored);
}

}  // namespace

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Create(size_t count,
                                                               HostAllocator* allocator) {
  const size_t bytes = kHeaderBytes + count * sizeof(float);
  FileDescriptor file(open(kFolder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  struct statfs room{};
  if (!file.valid() || fstatfs(file.get(), &room) != 0) return FileError(kFolder, "write there");
  if (file.get() > sysconf(_SC_OPEN_MAX) / 2) {
    return absl::ResourceExhaustedError("half of all files that `ulimit -n` allows are open");
  }
  // A size of 0 is no limit.
  if (room.f_blocks > 0 && bytes / room.f_bsize + room.f_blocks / 4 >= room.f_bavail) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kFolder, " is too small for ", bytes, " more bytes"));
  }
  // Now, since a page that is missing later would be a SIGBUS.
  if (TEMP_FAILURE_RETRY(fallocate(file.get(), 0, 0, static_cast<off_t>(bytes))) != 0) {
    return FileError(kFolder, "take memory from it");
  }
  std::string key(kKeyBytes, '\0');
  if (getentropy(key.data(), key.size()) != 0) return FileError(kFolder, "make a key");
  RETURN_IF_ERROR(WriteAll(file, key, kFolder));
  ASSIGN_OR_RETURN(const std::shared_ptr<char> mapping,
                   Map(file, bytes, /*writable=*/true, allocator));
  v1::SharedFile name;
  name.set_process(getpid());
  name.set_fd(file.get());
  name.set_key(key);
  return std::make_shared<SharedFile>(std::move(file), std::move(name), mapping, bytes);
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Open(const v1::SharedFile& name,
                                                             bool writable,
                                                             HostAllocator* allocator) {
  absl::Status gone = absl::UnavailableError("its shared memory is out of reach");
  // O_PATH has no effect on whatever this turns out to be, such as a device or a pipe.
  const std::string path = absl::StrCat("/proc/", name.process(), "/fd/", name.fd());
  const FileDescriptor handle(open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat info{};
  struct statfs system{};
  if (fstat(handle.get(), &info) != 0 || fstatfs(handle.get(), &system) != 0 ||
      !S_ISREG(info.st_mode) || info.st_nlink != 0 || info.st_uid != geteuid() ||
      std::cmp_less(info.st_size, kHeaderBytes) || system.f_type != TMPFS_MAGIC ||
      !SharesNetworkWith(name.process())) {
    return gone;
  }
  const FileDescriptor file(open(absl::StrCat("/proc/self/fd/", handle.get()).c_str(),
                                 (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC));
  std::string key(kKeyBytes, '\0');
  if (read(file.get(), key.data(), key.size()) != kKeyBytes || key != name.key()) return gone;
  ASSIGN_OR_RETURN(const std::shared_ptr<char> mapping,
                   Map(file, info.st_size, writable, allocator));
  return std::make_shared<SharedFile>(FileDescriptor(), name, mapping, info.st_size);
}

std::span<float> SharedFile::floats() const {
  return {reinterpret_cast<float*>(mapping_.get() + kHeaderBytes),
          (bytes_ - kHeaderBytes) / sizeof(float)};
}

}  // namespace accrual

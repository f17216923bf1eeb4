#include "common/store/bucket.h"

#include <dlfcn.h>

#include <filesystem>

#include "common/base/status.h"

// A test links the plugin in. In the program, the address is null.
#pragma weak AccrualOpenBucket

namespace accrual {

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenBucket(std::string_view bucket,
                                                        const Patience& patience) {
  auto* open = &AccrualOpenBucket;
  if (open == nullptr) {
    std::error_code ignored;
    const std::filesystem::path path =
        std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "libaccrual_s3.so";
    // It is never unloaded, because the SDK keeps threads.
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
      open = reinterpret_cast<decltype(open)>(dlsym(library, "AccrualOpenBucket"));
    }
    if (open == nullptr) return BadInput(dlerror(), "; to use s3://, install the whole package");
  }
  absl::StatusOr<std::unique_ptr<ObjectStore>> store;
  open(bucket, patience, store);
  return store;
}

}  // namespace accrual

#include "kernels/gpu_loader.h"

#include <absl/strings/str_cat.h>
#include <dlfcn.h>

#include "common/version.h"

namespace accrual {

std::filesystem::path DefaultGpuPlugin() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() /
         "libaccrual_cuda.so";
}

// Nothing is ever unloaded, because CUDA keeps threads and exit handlers.
absl::StatusOr<std::unique_ptr<GpuPlatform>> LoadGpuPlatform(const std::filesystem::path& plugin) {
  // First, which spares a machine without a GPU the time and memory of loading the libraries.
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    return absl::NotFoundError("there is no NVIDIA driver (libcuda.so.1)");
  }
  if (std::error_code ignored; !std::filesystem::exists(plugin, ignored)) {
    return absl::NotFoundError(absl::StrCat(
        plugin.string(), " is missing; build with CUDA 13, cuDNN 9 and NCCL in CUDA_HOME"));
  }
  void* library = dlopen(plugin.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, kGpuPluginEntry) : nullptr;
  if (entry == nullptr) {
    return absl::NotFoundError(absl::StrCat(
        dlerror(), "; put the libraries of CUDA 13, cuDNN 9 and NCCL 2 on LD_LIBRARY_PATH"));
  }
  std::unique_ptr<GpuPlatform> platform(
      reinterpret_cast<GpuPluginEntry*>(entry)(std::string(kRelease).c_str()));
  if (platform == nullptr) {
    return absl::NotFoundError(absl::StrCat(plugin.string(), " is not of release ", kRelease));
  }
  return platform;
}

}  // namespace accrual

// How every kernel's one parameter begins. It lets a machine without a GPU run the very kernels
// that ship: a stand-in for cudaLaunchKernel asks it for the launch as a call on the host.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace accrual::cuda {

struct HostCall {
  std::function<void()> run;          // Holds copies of the arguments.
  std::vector<const void*> pointers;  // Among them; each is null or in device memory.
};

struct LaunchHeader {
  size_t groups;  // Of a reduction.
  size_t count;   // The elements, or the terms in each group.
  HostCall (*on_host)(const void* parameter);
};

}  // namespace accrual::cuda

#pragma once

#include <memory>

#include "kernels/device.h"

namespace accrual {

// A device on oneDNN. Its results depend on `threads`, which splits the sums.
std::unique_ptr<Device> MakeCpuDevice(int threads);

}  // namespace accrual

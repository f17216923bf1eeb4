#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/layer.h"

namespace accrual::cuda {

// Images are in PyTorch's order. The layer must not outlive `context`.
absl::StatusOr<std::unique_ptr<Layer>> PlanLayer(const Context& context, LayerSpec spec);

}  // namespace accrual::cuda

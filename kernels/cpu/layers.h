#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "kernels/cpu/primitive.h"
#include "kernels/layer.h"

namespace accrual {

// The layer must not outlive `context`.
absl::StatusOr<std::unique_ptr<Layer>> PlanCpuLayer(DnnContext& context, const LayerSpec& spec);

}  // namespace accrual

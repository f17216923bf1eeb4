// The layers on cuDNN's legacy API, which no other file calls.
#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/layer.h"

namespace accrual::cuda {

// Leaves the bias out. Fails with kUnimplemented if cuDNN has no algorithm for the spec.
absl::StatusOr<std::unique_ptr<Layer>> PlanConvolution(const Context& context,
                                                       const LayerSpec& spec);

absl::StatusOr<std::unique_ptr<Layer>> PlanPooling(const Context& context, const LayerSpec& spec);

}  // namespace accrual::cuda

// A convolution and the max pooling after it, as one layer.
//
// Pooling hands the gradient to one position in each window, and a ReLU after it to about half of
// those. So the backward pass visits only these "hits", each with its patch of the input, where a
// dense one multiplies mostly zeros. The forward pass pools a few images at a time, in the cache.
#pragma once

#include <memory>

#include "kernels/layer.h"

namespace accrual {

// Whether the fused layer takes this pair, and is the faster way.
bool SuitsConvPool(const LayerSpec& conv, const LayerSpec& pool);

// The plain convolution, on part of the batch, that the fused layer needs.
LayerSpec InnerConvolution(const LayerSpec& fused);

std::unique_ptr<Layer> MakeConvPool(const LayerSpec& fused, std::unique_ptr<Layer> convolution);

}  // namespace accrual

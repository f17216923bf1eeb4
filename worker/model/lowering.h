#pragma once

#include <optional>
#include <vector>

#include "kernels/device.h"
#include "proto/graph.pb.h"

namespace accrual {

// A layer as a device runs it. The offsets are into the flat buffer.
struct Operation {
  LayerSpec spec;
  std::optional<size_t> weight = std::nullopt;
  std::optional<size_t> bias = std::nullopt;
};

// The operations that compute `graph` on `device`, from and to PyTorch's order. It drops, reorders
// and fuses layers only where values and gradients stay the same.
std::vector<Operation> Lower(const v1::Graph& graph, const Device& device);

}  // namespace accrual

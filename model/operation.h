#pragma once

#include <optional>
#include <span>

#include "kernels/layer_spec.h"
#include "proto/graph.pb.h"

namespace accrual {

// A layer as a device runs it. Value 0 is the features, and value n the output of operation n - 1.
struct Operation {
  LayerSpec spec;
  std::optional<int> input = std::nullopt;
  std::optional<int> other = std::nullopt;
  // Into the graph, or null.
  const v1::Parameter* weight = nullptr;
  const v1::Parameter* bias = nullptr;
  const v1::Parameter* mean = nullptr;
  const v1::Parameter* variance = nullptr;
  std::span<const float> constant = {};
  int64_t stored_count = 0;   // The floats that one example's output takes.
  bool plain = true;          // Whether the output is float32 in PyTorch's order.
  bool defers = false;        // See Device::DefersWeightGradient.
  bool has_backward = false;  // Whether its output needs a gradient.
  // An embedding layer, which the network does not run: its output is given, and its gradient
  // taken.
  bool given = false;

  bool has_parameters() const { return weight != nullptr || mean != nullptr; }
};

}  // namespace accrual

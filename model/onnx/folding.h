// Evaluates the nodes that do not depend on the model's input. Exporters leave them for the
// arithmetic on shapes, and for the ones and zeros of a norm without weights.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "model/onnx/constant.h"

namespace accrual::onnx {

// A node's inputs; empty for one that is left out.
using Constants = std::vector<std::optional<Constant>>;

bool CanFold(std::string_view op);
// The Shape operator reads only the shape of its input.
absl::StatusOr<Constant> Fold(const Node& node, const Constants& inputs, ModelFolder& folder);

// The shape that a Reshape, Flatten, Squeeze or Unsqueeze node makes of `shape`.
absl::StatusOr<Shape> Reshaped(const Node& node, const Shape& shape,
                               const std::optional<Constant>& argument);

}  // namespace accrual::onnx

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

#include "common/tensor/host_buffer.h"
#include "common/tensor/shape.h"
#include "model/onnx/model_folder.h"
#include "proto/onnx.pb.h"

namespace accrual::onnx {

// A tensor that does not depend on the model's input. Whole numbers are floats too, which is exact
// for any size that a shape can have.
struct Constant {
  Shape shape;
  HostBuffer values;
  std::string name = {};
  // It is a parameter or a buffer of the user's model, not one that the exporter generated.
  bool named_by_user = false;
  // A cast to 16 bits sets only this, and Rounded() rounds. So a layer under autocast keeps its
  // float32 weights, as in PyTorch.
  Tensor::Type type = Tensor::FLOAT;
  // Its values come from one of the file's initializers.
  bool stored = false;
  bool transposed = false;

  static Constant Of(const Shape& numbers);

  bool IsAll(float value) const;
  // Saturates.
  Shape Integers() const;
  // Requires a matrix.
  Constant Transposed() const;
  // With the values that its type can hold.
  Constant Rounded() const;
  // `to` is the number of a Tensor::Type.
  absl::StatusOr<Constant> Cast(int64_t to) const;
};

// `type` is the number of a Tensor::Type.
bool IsFloatingPoint(int64_t type);

// External data must lie in `folder` or below it.
absl::StatusOr<Constant> ReadTensor(const Tensor& tensor, ModelFolder& folder);

}  // namespace accrual::onnx

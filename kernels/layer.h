// One layer, prepared by a device for one batch size.
#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <cstdint>

namespace accrual {

// The shape of one example. A vector has a height and a width of 1.
struct Dims {
  int64_t channels = 1;
  int64_t height = 1;
  int64_t width = 1;

  constexpr int64_t count() const { return channels * height * width; }
};

struct Extent {
  int height = 0;
  int width = 0;
};

struct Window {
  Extent kernel;
  Extent stride;
  Extent padding;
};

enum class LayerKind : uint8_t {
  kConv2d,
  kConv2dMaxPool2d,  // Only where Device::FusesPooling.
  kMaxPool2d,
  kAvgPool2d,
  kLinear,
  kRelu,
  kDropout,
  kFlatten,    // From the device's image layout to PyTorch's order.
  kUnflatten,  // And back.
};

// Of the products in convolutions and linear layers. Sums, and all that is stored, are float32.
enum class Precision : uint8_t { kFp32, kTf32, kBf16 };

struct LayerSpec {
  LayerKind kind = LayerKind::kRelu;
  int64_t batch = 1;
  Dims input = {};
  Dims output = {};
  Window window = {};
  Window pool = {};  // Of kConv2dMaxPool2d.
  bool bias = false;
  bool count_include_pad = true;
  float drop_probability = 0;
  uint64_t random_stream = 0;              // Tells a model's dropout layers apart.
  Precision precision = Precision::kFp32;  // A device may be more precise.
  bool deterministic = true;
  size_t workspace_limit = SIZE_MAX;  // To be kept if there is a choice.
  bool input_gradient = true;         // Whether Backward writes dx.
};

// What Backward may read, besides dy, the weight and `saved`.
constexpr bool BackwardReadsInput(LayerKind kind) {
  return kind == LayerKind::kConv2d || kind == LayerKind::kConv2dMaxPool2d ||
         kind == LayerKind::kLinear || kind == LayerKind::kMaxPool2d ||
         kind == LayerKind::kAvgPool2d;
}
constexpr bool BackwardReadsOutput(LayerKind kind) {
  return kind == LayerKind::kRelu || kind == LayerKind::kMaxPool2d || kind == LayerKind::kAvgPool2d;
}

// Device memory. Images are in the device's layout, and parameters in PyTorch's.
struct Operands {
  const float* x = nullptr;
  float* y = nullptr;
  const float* dy = nullptr;
  float* dx = nullptr;
  const float* weight = nullptr;
  const float* bias = nullptr;
  float* dweight = nullptr;
  float* dbias = nullptr;
  void* saved = nullptr;           // Carried from Forward to Backward.
  void* workspace = nullptr;       // Only for the length of one call.
  const uint64_t* seed = nullptr;  // Null when not training, which turns dropout off.
};

class Layer {
 public:
  virtual ~Layer() = default;

  virtual size_t saved_bytes() const { return 0; }
  virtual size_t workspace_bytes() const { return 0; }

  virtual absl::Status Forward(const Operands& operands) = 0;
  // Overwrites dx, dweight and dbias.
  virtual absl::Status Backward(const Operands& operands) = 0;
};

}  // namespace accrual

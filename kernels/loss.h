// The losses, one example at a time.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/host_device.h"

namespace accrual {

enum class LossKind : uint8_t { kCrossEntropy, kMse, kBceWithLogits };

struct LossSpec {
  LossKind kind = LossKind::kCrossEntropy;
  int64_t batch = 1;
  int64_t outputs = 1;
  // Of cross-entropy. The weights are in device memory, or null if all are 1.
  double label_smoothing = 0;
  const float* class_weights = nullptr;

  // Cross-entropy's target is the class's number.
  constexpr int64_t targets() const { return kind == LossKind::kCrossEntropy ? 1 : outputs; }
};

// Sums over examples, with each loss times its ExampleWeight. An example with several binary labels
// can be correct in part.
struct LossTotals {
  double loss = 0;
  double correct = 0;
};

ACCRUAL_HOST_DEVICE inline double ExampleWeight(const LossSpec& spec, int64_t row,
                                                const float* targets) {
  return spec.class_weights != nullptr ? spec.class_weights[static_cast<int64_t>(targets[row])] : 1;
}

// Returns the loss of example `row`. Unless `gradients` is null, writes that row of the gradient
// of the batch's mean loss. In float64, where the last bit of exp and log does not show. As in
// PyTorch, that mean divides by `weight_sum`, the sum of the batch's ExampleWeights.
inline LossTotals ExampleLoss(const LossSpec& spec, int64_t row, const float* outputs,
                              const float* targets, double weight_sum, float* gradients) {
  const int64_t n = spec.outputs;
  const float* output = outputs + row * n;
  const float* target = targets + row * spec.targets();
  float* gradient = gradients == nullptr ? nullptr : gradients + row * n;
  const double per_example = 1 / weight_sum;

  if (spec.kind == LossKind::kCrossEntropy) {
    const auto label = static_cast<int64_t>(*target);
    int64_t best = 0;
    for (int64_t i = 1; i < n; ++i) best = output[i] > output[best] ? i : best;
    const double top = output[best];
    double sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += exp(output[i] - top);
    // The target, which weights and smoothing keep from adding up to 1.
    const auto wanted = [&](int64_t i) {
      const double share = (i == label ? 1 - spec.label_smoothing : 0) +
                           spec.label_smoothing / static_cast<double>(n);
      return spec.class_weights != nullptr ? share * spec.class_weights[i] : share;
    };
    const double log_partition = log(sum) + top;
    double mass = 0;
    double loss = 0;
    for (int64_t i = 0; i < n; ++i) {
      if (i != label && spec.label_smoothing == 0) continue;
      mass += wanted(i);
      loss += wanted(i) * (log_partition - output[i]);
    }
    for (int64_t i = 0; gradient != nullptr && i < n; ++i) {
      const double probability = exp(output[i] - top) / sum;
      gradient[i] = static_cast<float>((mass * probability - wanted(i)) * per_example);
    }
    return {loss, best == label ? 1.0 : 0.0};
  }

  const auto count = static_cast<double>(n);
  LossTotals sums;
  for (int64_t i = 0; i < n; ++i) {
    const double x = output[i];
    const double y = target[i];
    double slope = 2 * (x - y);
    if (spec.kind == LossKind::kMse) {
      sums.loss += (x - y) * (x - y);
    } else {
      sums.loss += fmax(x, 0.0) - x * y + log1p(exp(-fabs(x)));
      sums.correct += (x > 0) == (y > 0.5) ? 1 : 0;
      slope = 1 / (1 + exp(-x)) - y;
    }
    if (gradient != nullptr) gradient[i] = static_cast<float>(slope * per_example / count);
  }
  return {sums.loss / count, sums.correct / count};
}

}  // namespace accrual

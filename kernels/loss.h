// The losses, one example at a time. Every device runs this code.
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

  // Cross-entropy's target is the class's number.
  constexpr int64_t targets() const { return kind == LossKind::kCrossEntropy ? 1 : outputs; }
};

// Sums over examples. An example with several binary labels can be correct in part.
struct LossTotals {
  double loss = 0;
  double correct = 0;
};

// Returns the loss of example `row`. Unless `gradients` is null, writes that row of the gradient
// of the batch's mean loss. In float64, where the last bit of exp and log does not show.
ACCRUAL_HOST_DEVICE inline LossTotals ExampleLoss(const LossSpec& spec, int64_t row,
                                                  const float* outputs, const float* targets,
                                                  float* gradients) {
  const int64_t n = spec.outputs;
  const float* output = outputs + row * n;
  const float* target = targets + row * spec.targets();
  float* gradient = gradients == nullptr ? nullptr : gradients + row * n;
  const double per_example = 1 / static_cast<double>(spec.batch);

  if (spec.kind == LossKind::kCrossEntropy) {
    const auto label = static_cast<int64_t>(*target);
    int64_t best = 0;
    for (int64_t i = 1; i < n; ++i) best = output[i] > output[best] ? i : best;
    const double top = output[best];
    double sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += exp(output[i] - top);
    for (int64_t i = 0; gradient != nullptr && i < n; ++i) {
      const double probability = exp(output[i] - top) / sum;
      gradient[i] = static_cast<float>((probability - (i == label ? 1 : 0)) * per_example);
    }
    return {log(sum) + top - output[label], best == label ? 1.0 : 0.0};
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

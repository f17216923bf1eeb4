#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace accrual {

enum class UpdateRule : uint8_t { kSgd, kAdam, kAdagrad, kRmsprop };

// The coefficients of one update, with all that depends on the step's number worked out.
struct OptimizerStep {
  UpdateRule rule = UpdateRule::kSgd;
  bool nesterov = false;
  bool centered = false;
  bool amsgrad = false;  // Only on the CPU. It keeps the largest second moment in kMeanGradient.
  // Only for SGD on the CPU: it rounds as PyTorch's does there, with fused multiply-adds.
  bool fused = false;
  float rate = 0;
  float gradient_scale = 1;
  float l2 = 0;        // gradient += l2 * weight
  float keep = 1;      // weight *= keep: AdamW's decay
  float momentum = 0;  // first = momentum * first + momentum_gain * gradient
  float momentum_gain = 1;
  float beta = 1;  // second = beta * second + beta_gain * gradient^2
  float beta_gain = 1;
  float root_scale = 1;  // The step is divided by root_scale * sqrt(second) + eps.
  float eps = 0;
};

// One update of a whole model.
struct ModelStep {
  OptimizerStep elementwise;
  // For Muon's matrices: one rule that writes the momentum's direction in place of new weights,
  // and one that takes that direction, once it is orthogonal, as the gradient.
  OptimizerStep direction;
  OptimizerStep descent;
};

// Indices into UpdateOperands::state.
enum StateKind : uint8_t { kFirstMoment, kSecondMoment, kMeanGradient, kStateKinds };

// `count` elements of each. `updated` may be `weights`; state that the rule does not use is null.
struct UpdateOperands {
  const float* gradient = nullptr;
  const float* weights = nullptr;
  float* updated = nullptr;
  std::array<float*, kStateKinds> state = {};
  size_t count = 0;
  bool decay = true;

  // The same for the elements [begin, end).
  UpdateOperands Slice(size_t begin, size_t end, bool slice_decays) const {
    UpdateOperands slice{gradient + begin, weights + begin, updated + begin, state,
                         end - begin,      slice_decays};
    for (float*& values : slice.state) values = values == nullptr ? nullptr : values + begin;
    return slice;
  }
};

struct FlatRange {
  size_t begin;
  size_t end;
};

// A stretch of a flat buffer, and what an update does to it.
struct UpdateRange {
  enum class Action : uint8_t {
    kStep,
    kStepWithoutDecay,
    kSubtract,  // updated = weights - gradient
    kNone,
  };

  size_t begin = 0;
  size_t end = 0;
  Action action = Action::kStep;
};

// Where an update also adds the gradient as it found it. Null is nowhere.
struct GradientSum {
  float* values = nullptr;
  bool empty = false;  // Whether the gradient is its first term.
};

// How to scale a tensor by its L2 norm.
struct NormRule {
  // PyTorch's clip_grad_norm_.
  static constexpr NormRule Clip(double max_norm) { return {max_norm, 1e-6, 1}; }
  static constexpr NormRule Normalize(double eps) { return {1, 0, 1 / eps}; }

  constexpr double FactorFor(double norm) const {
    return target < max_factor * (norm + margin) ? target / (norm + margin) : max_factor;
  }

  double target;
  double margin;
  double max_factor;
};

}  // namespace accrual

// The formulas of kernels/loss.h in float32, with 32 threads for each example.
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/loss_kernels.h"

namespace accrual::cuda {
namespace {

constexpr unsigned kWidth = 32;
constexpr unsigned kExamples = kThreads / kWidth;

struct WeightSum {
  using Sum = double;
  KERNEL_INLINE Sum Term(size_t, size_t row) const { return ExampleWeight(spec, row, targets); }
  KERNEL_INLINE void Finish(size_t, Sum sum) const { scratch->total = sum; }

  LossSpec spec;
  const float* targets;
  Scratch* scratch;
};

struct Losses {
  struct Best {
    float value;
    uint32_t index;
  };
  struct Parts {
    float loss;
    float mass;    // Of the targets. For binary labels, how many are right.
    float others;  // exp(output - best), over all but the best.
  };
  struct Shared {
    Best best[kThreads];
    Parts parts[kThreads];
    float totals[kExamples][2];
  };

  // The first of equals.
  KERNEL_INLINE static Best BestOf(const Shared& shared, unsigned thread) {
    const Best* all = &shared.best[thread - thread % kWidth];
    Best best = all[0];
    for (unsigned i = 1; i < kWidth; ++i) {
      const bool tie = all[i].value == best.value && all[i].index < best.index;
      if (all[i].value > best.value || tie) best = all[i];
    }
    return best;
  }

  KERNEL_INLINE static Parts SumOf(const Shared& shared, unsigned thread) {
    const Parts* all = &shared.parts[thread - thread % kWidth];
    Parts sum = {};
    for (unsigned i = 0; i < kWidth; ++i) {
      sum = {sum.loss + all[i].loss, sum.mass + all[i].mass, sum.others + all[i].others};
    }
    return sum;
  }

  // The target, which weights and smoothing keep from adding up to 1.
  KERNEL_INLINE float Wanted(uint32_t i, uint32_t label) const {
    const float share = (i == label ? confidence : 0) + smoothing;
    return class_weights != nullptr ? share * class_weights[i] : share;
  }

  // Calls `phase(thread, row, offset of the row)` for the threads that have an example.
  template <typename Phase>
  KERNEL_INLINE void RunRows(Block& block, uint32_t first, Phase phase) const {
    block.Run([&](unsigned thread) {
      const uint32_t row = first + thread / kWidth;
      if (row < batch) phase(thread, row, size_t{row} * n);
    });
  }

  KERNEL_INLINE void CrossEntropy(Block& block, Shared& shared, uint32_t first) const {
    RunRows(block, first, [&](unsigned thread, uint32_t, size_t at) {
      Best best = {outputs[at], 0};
      for (uint32_t i = thread % kWidth; i < n; i += kWidth) {
        if (outputs[at + i] > best.value) best = {outputs[at + i], i};
      }
      shared.best[thread] = best;
    });
    RunRows(block, first, [&](unsigned thread, uint32_t row, size_t at) {
      const Best best = BestOf(shared, thread);
      const auto label = static_cast<uint32_t>(targets[row]);
      Parts parts = {};
      for (uint32_t i = thread % kWidth; i < n; i += kWidth) {
        const float lead = best.value - outputs[at + i];
        if (i != best.index) parts.others += expf(-lead);
        if (i != label && smoothing == 0) continue;
        parts.mass += Wanted(i, label);
        parts.loss += Wanted(i, label) * lead;
      }
      shared.parts[thread] = parts;
    });
    RunRows(block, first, [&](unsigned thread, uint32_t row, size_t at) {
      const Best best = BestOf(shared, thread);
      const Parts sum = SumOf(shared, thread);
      const auto label = static_cast<uint32_t>(targets[row]);
      const float weight =
          class_weights != nullptr ? static_cast<float>(scratch->total) : static_cast<float>(batch);
      const float per_example = 1 / weight;
      const float per_exp = sum.mass / (1 + sum.others);
      for (uint32_t i = thread % kWidth; gradients != nullptr && i < n; i += kWidth) {
        gradients[at + i] =
            (expf(outputs[at + i] - best.value) * per_exp - Wanted(i, label)) * per_example;
      }
      if (thread % kWidth > 0) return;
      float* totals = shared.totals[thread / kWidth];
      totals[0] += sum.loss + sum.mass * log1pf(sum.others);
      totals[1] += best.index == label ? 1 : 0;
    });
  }

  KERNEL_INLINE void Elementwise(Block& block, Shared& shared, uint32_t first) const {
    const float per_element = 1 / (static_cast<float>(batch) * static_cast<float>(n));
    RunRows(block, first, [&](unsigned thread, uint32_t, size_t at) {
      Parts parts = {};
      for (uint32_t i = thread % kWidth; i < n; i += kWidth) {
        const float x = outputs[at + i];
        const float y = targets[at + i];
        float slope = 2 * (x - y);
        if (kind == LossKind::kMse) {
          parts.loss += (x - y) * (x - y);
        } else {
          parts.loss += fmaxf(x, 0) - x * y + log1pf(expf(-fabsf(x)));
          parts.mass += (x > 0) == (y > 0.5F) ? 1 : 0;
          slope = 1 / (1 + expf(-x)) - y;
        }
        if (gradients != nullptr) gradients[at + i] = slope * per_element;
      }
      shared.parts[thread] = parts;
    });
    RunRows(block, first, [&](unsigned thread, uint32_t, size_t) {
      if (thread % kWidth > 0) return;
      const Parts sum = SumOf(shared, thread);
      shared.totals[thread / kWidth][0] += sum.loss / static_cast<float>(n);
      shared.totals[thread / kWidth][1] += sum.mass / static_cast<float>(n);
    });
  }

  KERNEL_INLINE void operator()(Block& block, Shared& shared) const {
    block.Run([&](unsigned thread) {
      if (thread < 2 * kExamples) shared.totals[thread / 2][thread % 2] = 0;
    });
    for (uint32_t first = block.index() * kExamples; first < batch; first += blocks * kExamples) {
      kind == LossKind::kCrossEntropy ? CrossEntropy(block, shared, first)
                                      : Elementwise(block, shared, first);
    }
    block.Run([&](unsigned thread) {
      if (thread >= 2) return;
      double sum = 0;
      for (const auto& totals : shared.totals) sum += totals[thread];
      scratch->sums[block.index()][thread] = sum;
    });
  }

  LossKind kind;
  uint32_t batch;
  uint32_t n;
  uint32_t blocks;
  float confidence;
  float smoothing;  // For each class.
  const float* class_weights;
  const float* outputs;
  const float* targets;
  float* gradients;
  Scratch* scratch;
};

struct AddToTotals {
  // Without initialisers, which shared memory does not allow.
  struct Sum {
    KERNEL_INLINE Sum operator+(const Sum& other) const {
      return {loss + other.loss, correct + other.correct};
    }

    double loss;
    double correct;
  };
  KERNEL_INLINE Sum Term(size_t, size_t i) const {
    return {scratch->sums[i][0], scratch->sums[i][1]};
  }
  KERNEL_INLINE void Finish(size_t, Sum sum) const {
    totals->loss.loss += sum.loss;
    totals->loss.correct += sum.correct;
  }

  const Scratch* scratch;
  PassTotals* totals;
};

}  // namespace

cudaError_t LaunchLoss(cudaStream_t stream, const LossSpec& spec, const float* outputs,
                       const float* targets, float* gradients, PassTotals* totals,
                       Scratch* scratch) {
  if (spec.class_weights != nullptr) {
    RETURN_IF_NOT_LAUNCHED(SumGroups<WeightSum>(stream, 1, spec.batch, spec, targets, scratch));
  }
  const auto blocks =
      static_cast<uint32_t>(std::min(DivideUp(spec.batch, kExamples), kScratchSums));
  const Losses losses = {
      spec.kind,
      static_cast<uint32_t>(spec.batch),
      static_cast<uint32_t>(spec.outputs),
      blocks,
      static_cast<float>(1 - spec.label_smoothing),
      static_cast<float>(spec.label_smoothing / static_cast<double>(spec.outputs)),
      spec.class_weights,
      outputs,
      targets,
      gradients,
      scratch};
  RETURN_IF_NOT_LAUNCHED(
      Launch(stream, blocks, losses, spec.class_weights, outputs, targets, gradients, scratch));
  return SumGroups<AddToTotals>(stream, 1, blocks, scratch, totals);
}

}  // namespace accrual::cuda

#include "kernels/cpu/vector_math.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/denormals.h"
#include "kernels/cpu/highway_targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_math.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace accrual::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Calls `body(tag, index)` on whole vectors and then on single elements. Returns whether all that
// it returned was finite.
template <typename Body>
HWY_INLINE bool ForEach(size_t count, Body body) {
  const ScopedFlushDenormals flush;
  size_t index = 0;
  const auto run = [&](auto d) HWY_ATTR {
    // x - x is zero, unless x is NaN or infinite.
    auto residue = hn::Zero(d);
    for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
      const auto result = body(d, index);
      residue = hn::Or(residue, hn::Sub(result, result));
    }
    return hn::AllFalse(d, hn::IsNaN(residue));
  };
  const bool finite = run(hn::ScalableTag<float>());
  return run(hn::CappedTag<float, 1>()) && finite;
}

// Returns the direction of the step, and updates the state.
template <UpdateRule kRule, typename D, typename V>
HWY_INLINE V Direction(D d, const OptimizerStep& step, const UpdateOperands& operands, size_t i,
                       V gradient) {
  // state = decay * state + gain * value
  const auto blend = [&](StateKind kind, float decay, float gain, V value) HWY_ATTR {
    float* state = operands.state[kind] + i;
    const V result = hn::Set(d, decay) * hn::LoadU(d, state) + hn::Set(d, gain) * value;
    hn::StoreU(result, d, state);
    return result;
  };
  const auto first_moment = [&](V value) HWY_ATTR {
    return blend(kFirstMoment, step.momentum, step.momentum_gain, value);
  };

  if constexpr (kRule == UpdateRule::kSgd) {
    if (step.momentum == 0) return gradient;
    const V first = first_moment(gradient);
    if (!step.nesterov) return first;
    return hn::Set(d, step.momentum_gain) * gradient + hn::Set(d, step.momentum) * first;
  } else {
    V second = blend(kSecondMoment, step.beta, step.beta_gain, gradient * gradient);
    if (kRule == UpdateRule::kRmsprop && step.centered) {
      const V mean = blend(kMeanGradient, step.beta, step.beta_gain, gradient);
      second = hn::ZeroIfNegative(second - mean * mean);  // Rounding can cross zero.
    }
    if (kRule == UpdateRule::kAdam && step.amsgrad) {
      float* largest = operands.state[kMeanGradient] + i;
      second = hn::IfThenElse(second < hn::LoadU(d, largest), hn::LoadU(d, largest), second);
      hn::StoreU(second, d, largest);
    }
    const V divisor = hn::Set(d, step.root_scale) * hn::Sqrt(second) + hn::Set(d, step.eps);
    if constexpr (kRule == UpdateRule::kAdam) return first_moment(gradient) / divisor;
    return step.momentum == 0 ? gradient / divisor : first_moment(gradient / divisor);
  }
}

// The arguments are copies, so that the compiler can see that the stores leave them alone.
template <UpdateRule kRule>
bool UpdateWith(const OptimizerStep step, const UpdateOperands operands) {
  const float l2 = operands.decay ? step.l2 : 0;
  const float keep = operands.decay ? step.keep : 1;
  return ForEach(operands.count, [=](auto d, size_t i) HWY_ATTR {
    const auto weight = hn::LoadU(d, operands.weights + i);
    const auto gradient = hn::Set(d, step.gradient_scale) * hn::LoadU(d, operands.gradient + i) +
                          hn::Set(d, l2) * weight;
    const auto updated = hn::Set(d, keep) * weight -
                         hn::Set(d, step.rate) * Direction<kRule>(d, step, operands, i, gradient);
    hn::StoreU(updated, d, operands.updated + i);
    return updated;
  });
}

// factor * a + b, rounded once on every processor.
template <typename D, typename V>
HWY_INLINE V Fused(D d, float factor, V a, V b) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(hn::Set(d, factor), a, b);
#else
  std::array<float, hn::MaxLanes(D())> left;
  std::array<float, hn::MaxLanes(D())> right;
  hn::StoreU(a, d, left.data());
  hn::StoreU(b, d, right.data());
  for (size_t i = 0; i < left.size(); ++i) right[i] = std::fma(factor, left[i], right[i]);
  return hn::LoadU(d, right.data());
#endif
}

bool FusedSgd(const OptimizerStep step, const UpdateOperands operands) {
  const float l2 = operands.decay ? step.l2 : 0;
  return ForEach(operands.count, [=](auto d, size_t i) HWY_ATTR {
    const auto weight = hn::LoadU(d, operands.weights + i);
    auto direction =
        Fused(d, l2, weight, hn::Set(d, step.gradient_scale) * hn::LoadU(d, operands.gradient + i));
    if (step.momentum != 0) {
      float* state = operands.state[kFirstMoment] + i;
      const auto first =
          Fused(d, step.momentum_gain, direction, hn::Set(d, step.momentum) * hn::LoadU(d, state));
      hn::StoreU(first, d, state);
      direction = step.nesterov ? Fused(d, step.momentum, first, direction) : first;
    }
    const auto updated = Fused(d, -step.rate, direction, weight);
    hn::StoreU(updated, d, operands.updated + i);
    return updated;
  });
}

bool Update(const OptimizerStep& step, const UpdateOperands& operands) {
  switch (step.rule) {
    case UpdateRule::kSgd:
      if (step.fused) return FusedSgd(step, operands);
      return UpdateWith<UpdateRule::kSgd>(step, operands);
    case UpdateRule::kAdam:
      return UpdateWith<UpdateRule::kAdam>(step, operands);
    case UpdateRule::kAdagrad:
      return UpdateWith<UpdateRule::kAdagrad>(step, operands);
    case UpdateRule::kRmsprop:
      break;
  }
  return UpdateWith<UpdateRule::kRmsprop>(step, operands);
}

bool AddScaled(const float* a, float b_scale, const float* b, float* result, size_t count) {
  return ForEach(count, [=](auto d, size_t i) HWY_ATTR {
    const auto sum = hn::LoadU(d, a + i) + hn::Set(d, b_scale) * hn::LoadU(d, b + i);
    hn::StoreU(sum, d, result + i);
    return sum;
  });
}

bool Scale(float scale, const float* values, float* result, size_t count) {
  return ForEach(count, [=](auto d, size_t i) HWY_ATTR {
    const auto product = hn::Set(d, scale) * hn::LoadU(d, values + i);
    hn::StoreU(product, d, result + i);
    return product;
  });
}

void Gate(const float* gate, const float* values, float* result, size_t count) {
  ForEach(count, [=](auto d, size_t i) HWY_ATTR {
    const auto closed = hn::Le(hn::LoadU(d, gate + i), hn::Zero(d));
    const auto passed = hn::IfThenZeroElse(closed, hn::LoadU(d, values + i));
    hn::StoreU(passed, d, result + i);
    return passed;
  });
}

bool Finite(const float* values, size_t count) {
  return ForEach(count, [=](auto d, size_t i) HWY_ATTR { return hn::LoadU(d, values + i); });
}

// Plain C++ fixes the order of the additions; the compiler turns the lanes into vectors.
double SumOfSquares(const float* values, size_t count) {
  constexpr size_t kLanes = 16;
  const ScopedFlushDenormals flush;
  std::array<double, kLanes> lanes{};
  const auto square = [](double value) { return value * value; };
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += square(values[i + lane]);
  }
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  for (; i < count; ++i) sum += square(values[i]);
  return sum;
}

using Tag = hn::ScalableTag<float>;

// Only kDepth shows in the result: each block of that many products is summed by itself.
constexpr int64_t kDepth = 256;
constexpr int64_t kBlockRows = 192;
constexpr int64_t kTileRows = 6;
constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int64_t kTileColumns = 2 * kLanes;

// Copies `count` rows or columns into a panel of [depth][kWidth], with zeros beyond them.
template <int64_t kWidth>
void Pack(const float* source, int64_t count, int64_t stride, int64_t depth, int64_t depth_stride,
          float* panel) {
  for (int64_t p = 0; p < depth; ++p) {
    for (int64_t i = 0; i < kWidth; ++i)
      *panel++ = i < count ? source[i * stride + p * depth_stride] : 0;
  }
}

HWY_NOINLINE void MultiplyPanels(const float* a, const float* b, int64_t depth, float* tile) {
#if HWY_NATIVE_FMA
  const Tag d;
  std::array<hn::Vec<Tag>, 2 * kTileRows> sums;
  HWY_UNROLL(12) for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t p = 0; p < depth; ++p, a += kTileRows, b += kTileColumns) {
    const auto left = hn::LoadU(d, b);
    const auto right = hn::LoadU(d, b + kLanes);
    HWY_UNROLL(6) for (int64_t i = 0; i < kTileRows; ++i) {
      const auto factor = hn::Set(d, a[i]);
      sums[2 * i] = hn::MulAdd(factor, left, sums[2 * i]);
      sums[2 * i + 1] = hn::MulAdd(factor, right, sums[2 * i + 1]);
    }
  }
  HWY_UNROLL(12)
  for (int64_t i = 0; i < 2 * kTileRows; ++i) hn::StoreU(sums[i], d, tile + i * kLanes);
#else
  std::fill_n(tile, kTileRows * kTileColumns, 0);
  for (int64_t p = 0; p < depth; ++p, a += kTileRows, b += kTileColumns) {
    for (int64_t i = 0; i < kTileRows * kTileColumns; ++i) {
      tile[i] = std::fma(a[i / kTileColumns], b[i % kTileColumns], tile[i]);
    }
  }
#endif
}

// With `upper`, tiles below the diagonal are skipped.
void Product(const MatrixProduct& product, bool upper, const float* a, const float* b, float* c) {
  const ScopedFlushDenormals flush;
  const auto [m, n, k, transpose_a, transpose_b, alpha, beta] = product;
  const auto [a_row, a_depth] = transpose_a ? std::pair{int64_t{1}, m} : std::pair{k, int64_t{1}};
  const auto [b_column, b_depth] =
      transpose_b ? std::pair{k, int64_t{1}} : std::pair{int64_t{1}, n};
  HWY_ALIGN std::array<float, kBlockRows * kDepth> a_panels;
  HWY_ALIGN std::array<float, kTileColumns * kDepth> b_panel;
  HWY_ALIGN std::array<float, kTileRows * kTileColumns> tile;

  for (int64_t p = 0; p < k; p += kDepth) {
    const int64_t depth = std::min(kDepth, k - p);
    const float keep = p == 0 ? beta : 1;
    for (int64_t top = 0; top < m; top += kBlockRows) {
      const int64_t bottom = std::min(m, top + kBlockRows);
      for (int64_t row = top; row < bottom; row += kTileRows) {
        Pack<kTileRows>(a + row * a_row + p * a_depth, m - row, a_row, depth, a_depth,
                        &a_panels[(row - top) * depth]);
      }
      for (int64_t column = upper ? top : 0; column < n; column += kTileColumns) {
        const int64_t columns = std::min(kTileColumns, n - column);
        Pack<kTileColumns>(b + column * b_column + p * b_depth, columns, b_column, depth, b_depth,
                           b_panel.data());
        for (int64_t row = top; row < bottom && (!upper || row < column + columns);
             row += kTileRows) {
          MultiplyPanels(&a_panels[(row - top) * depth], b_panel.data(), depth, tile.data());
          for (int64_t i = 0; i < std::min(kTileRows, m - row); ++i) {
            float* out = c + (row + i) * n + column;
            for (int64_t j = 0; j < columns; ++j) {
              out[j] = alpha * tile[i * kTileColumns + j] + (keep == 0 ? 0 : keep * out[j]);
            }
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace accrual::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace accrual {

HWY_EXPORT(AddScaled);
HWY_EXPORT(Scale);
HWY_EXPORT(Gate);
HWY_EXPORT(Finite);
HWY_EXPORT(SumOfSquares);
HWY_EXPORT(Update);
HWY_EXPORT(Product);

bool AddFloats(const float* a, float b_scale, const float* b, float* result, size_t count) {
  return HWY_DYNAMIC_DISPATCH(AddScaled)(a, b_scale, b, result, count);
}

bool ScaleFloats(float scale, const float* values, float* result, size_t count) {
  return HWY_DYNAMIC_DISPATCH(Scale)(scale, values, result, count);
}

void GateFloats(const float* gate, const float* values, float* result, size_t count) {
  HWY_DYNAMIC_DISPATCH(Gate)(gate, values, result, count);
}

bool AllFinite(const float* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(Finite)(values, count);
}

double BlockSquares(const float* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(values, count);
}

double L2Norm(const float* values, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; i += kBlockElements) {
    sum += BlockSquares(values + i, std::min(kBlockElements, count - i));
  }
  return std::sqrt(sum);
}

bool UpdateWeights(const OptimizerStep& step, const UpdateOperands& operands) {
  return HWY_DYNAMIC_DISPATCH(Update)(step, operands);
}

void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b, float* c) {
  HWY_DYNAMIC_DISPATCH(Product)(product, /*upper=*/false, a, b, c);
}

void MultiplyBySelf(const SelfProduct& product, const float* a, float* c) {
  const auto [n, k, transpose, alpha] = product;
  const MatrixProduct general{n, n, k, transpose, !transpose, alpha};
  HWY_DYNAMIC_DISPATCH(Product)(general, /*upper=*/true, a, a, c);
  for (int64_t row = 1; row < n; ++row) {
    for (int64_t column = 0; column < row; ++column) c[row * n + column] = c[column * n + row];
  }
}

}  // namespace accrual
#endif

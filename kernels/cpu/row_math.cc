#include "kernels/cpu/row_math.h"

#include <hwy/highway.h>

#include <array>
#include <cmath>

#include "common/base/denormals.h"

namespace accrual {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The same on every processor, since it fixes the order of a row's sum of squares. Wider vectors
// would gain little: rows are short, and the time goes into fetching them.
using Quad = hn::FixedTag<float, 4>;
using Single = hn::CappedTag<float, 1>;

// Calls `body(tag, index)` on whole vectors and then on single elements.
template <typename Body>
HWY_INLINE void ForEach(size_t dim, Body body) {
  size_t index = 0;
  for (; index + 4 <= dim; index += 4) body(Quad(), index);
  for (; index < dim; ++index) body(Single(), index);
}

template <typename D>
HWY_INLINE auto GradientAt(D d, const RowStep& step, RowOperands operands, size_t i) {
  return hn::Set(d, step.gradient_scale) * hn::LoadU(d, operands.gradient + i) +
         hn::Set(d, step.l2) * hn::LoadU(d, operands.row + i);
}

float MeanSquare(const RowStep& step, RowOperands operands, size_t dim) {
  std::array<float, 4> sums{};
  ForEach(dim, [&](auto d, size_t i) {
    const auto gradient = GradientAt(d, step, operands, i);
    hn::StoreU(hn::LoadU(d, sums.data()) + gradient * gradient, d, sums.data());
  });
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(dim);
}

// `step` is a copy, so that the compiler can see that the stores leave it alone.
template <v1::RowOptimizer::Type kRule>
bool UpdateWith(const RowStep step, size_t dim, std::span<const RowOperands> rows) {
  bool finite = true;
  for (const RowOperands operands : rows) {
    float* state = operands.row + dim;
    float rate = step.rate;
    if constexpr (kRule == v1::RowOptimizer::ROWWISE_ADAGRAD) {
      *state += step.second_gain * MeanSquare(step, operands, dim);
      rate /= std::sqrt(*state) + step.eps;
    }
    ForEach(dim, [&](auto d, size_t i) {
      auto direction = GradientAt(d, step, operands, i);
      const auto square = direction * direction;
      if constexpr (kRule == v1::RowOptimizer::ADAGRAD) {
        const auto sum = hn::LoadU(d, state + i) + hn::Set(d, step.second_gain) * square;
        hn::StoreU(sum, d, state + i);
        direction = direction / (hn::Sqrt(sum) + hn::Set(d, step.eps));
      } else if constexpr (kRule == v1::RowOptimizer::SPARSE_ADAM) {
        const auto approach = [&](float* moment, float gain, auto target) {
          const auto before = hn::LoadU(d, moment);
          const auto after = before + hn::Set(d, gain) * (target - before);
          hn::StoreU(after, d, moment);
          return after;
        };
        const auto second = approach(state + dim + i, step.second_gain, square);
        direction = approach(state + i, step.first_gain, direction) /
                    (hn::Sqrt(second) + hn::Set(d, step.eps));
      }
      const auto updated = hn::LoadU(d, operands.row + i) - hn::Set(d, rate) * direction;
      hn::StoreU(updated, d, operands.row + i);
      finite &= hn::AllTrue(d, hn::IsFinite(updated));
    });
  }
  return finite;
}

}  // namespace

size_t RowStateSize(v1::RowOptimizer::Type rule, size_t dim) {
  if (rule == v1::RowOptimizer::SGD) return 0;
  if (rule == v1::RowOptimizer::ROWWISE_ADAGRAD) return 1;
  return rule == v1::RowOptimizer::ADAGRAD ? dim : 2 * dim;
}

RowStep::RowStep(const v1::RowOptimizer& settings, int64_t step, double lr_factor)
    : rule(settings.type()),
      l2(static_cast<float>(settings.weight_decay())),
      eps(static_cast<float>(settings.eps())) {
  const auto steps = static_cast<double>(step);
  double lr = settings.lr() * lr_factor / (1 + (steps - 1) * settings.lr_decay());
  if (rule == v1::RowOptimizer::SPARSE_ADAM) {
    lr *= std::sqrt(1 - std::pow(settings.betas(1), steps)) /
          (1 - std::pow(settings.betas(0), steps));
    first_gain = static_cast<float>(1 - settings.betas(0));
    second_gain = static_cast<float>(1 - settings.betas(1));
  }
  rate = static_cast<float>(lr);
}

bool UpdateRows(const RowStep& step, size_t dim, std::span<const RowOperands> rows) {
  const ScopedFlushDenormals flush;
  switch (step.rule) {
    case v1::RowOptimizer::SGD:
      return UpdateWith<v1::RowOptimizer::SGD>(step, dim, rows);
    case v1::RowOptimizer::ADAGRAD:
      return UpdateWith<v1::RowOptimizer::ADAGRAD>(step, dim, rows);
    case v1::RowOptimizer::ROWWISE_ADAGRAD:
      return UpdateWith<v1::RowOptimizer::ROWWISE_ADAGRAD>(step, dim, rows);
    default:
      return UpdateWith<v1::RowOptimizer::SPARSE_ADAM>(step, dim, rows);
  }
}

}  // namespace accrual

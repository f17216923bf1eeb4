// Every operation as a plain float64 loop in PyTorch's order, for tests to compare devices with.
#pragma once

#include <array>
#include <vector>

#include "kernels/layer.h"
#include "kernels/loss.h"
#include "kernels/matrix.h"
#include "proto/job.pb.h"

namespace accrual::reference {

using Values = std::vector<double>;

inline Values Widen(const std::vector<float>& values) { return {values.begin(), values.end()}; }

struct LayerResult {
  Values y;
  Values dx;
  Values dweight;
  Values dbias;
};

// The convolution and the pooling that a kConv2dMaxPool2d stands for.
std::array<LayerSpec, 2> Unfuse(const LayerSpec& fused);

LayerResult RunLayer(const LayerSpec& spec, const Values& x, const Values& weight,
                     const Values& bias, const Values& dy, uint64_t seed);

// The sum of the examples' losses.
double Loss(const LossSpec& spec, const Values& outputs, const Values& targets);

// PyTorch's documented algorithms, written out for one weight.
class Optimizer {
 public:
  explicit Optimizer(const v1::Optimizer& settings)
      : o_(settings), second_(settings.initial_accumulator_value()) {}

  double Step(double weight, double gradient);

 private:
  const v1::Optimizer& o_;
  int t_ = 0;
  double first_ = 0;
  double second_;
  double mean_ = 0;
};

Values Multiply(const MatrixProduct& product, const Values& a, const Values& b, Values c);

void MuonStep(const v1::Optimizer& settings, int64_t rows, int64_t columns, const Values& gradient,
              Values& momentum, Values& weights);

// |actual - expected| / |expected| in the L2 norm; NaN counts as infinitely wrong.
double RelativeError(const std::vector<float>& actual, const Values& expected);

}  // namespace accrual::reference

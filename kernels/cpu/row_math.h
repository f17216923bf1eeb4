// The optimizers of tables. Their bits are the same on every processor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "proto/job.pb.h"

namespace accrual {

// The floats of state that follow a row's `dim` values.
size_t RowStateSize(v1::RowOptimizer::Type rule, size_t dim);

// The coefficients of one update of a table.
struct RowStep {
  // Step number `step`, counted from 1, at `lr_factor` times the rate.
  RowStep(const v1::RowOptimizer& settings, int64_t step, double lr_factor);

  v1::RowOptimizer::Type rule;
  float rate = 0;
  float gradient_scale = 1;
  float l2;  // gradient += l2 * value
  float eps;
  // On what is added to the first moment, and to the second or to the sum of squares.
  float first_gain = 0;
  float second_gain = 1;
};

struct RowOperands {
  float* row;  // Its values, and then its state.
  const float* gradient;
};

// Returns whether all new values are finite.
bool UpdateRows(const RowStep& step, size_t dim, std::span<const RowOperands> rows);

}  // namespace accrual

// Small values that live in device memory.
#pragma once

#include <cstdint>

#include "kernels/loss.h"
#include "kernels/optimizer_step.h"

namespace accrual {

// What changes from one minibatch to the next. Kernels read it from memory, so that every
// steady step makes the very same calls.
struct StepArguments {
  uint64_t seed = 0;
  ModelStep optimizer;
};

// Where the results of a pass gather.
struct PassTotals {
  LossTotals loss;
  uint64_t non_finite = 0;
};

}  // namespace accrual

#pragma once

#include "proto/job.pb.h"

namespace accrual {

// The factor on the learning rate for a step that takes the job from `from` to `to`, in epochs.
// Warm-up goes by the end of the step and decay by its start, so that no step has a rate of zero.
double LrFactor(const v1::Schedule& schedule, double epochs, double from, double to);

}  // namespace accrual

#include "server/schedule/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace accrual {
namespace {

double Decay(const v1::Schedule& schedule, double epochs, double position) {
  switch (schedule.type()) {
    case v1::Schedule::STEP:
      // The margin keeps 0.3 / 0.1 from rounding down to 2.
      return std::pow(schedule.gamma(), std::floor(position / schedule.step_epochs() + 1e-12));
    case v1::Schedule::COSINE:
      if (const double warmup = schedule.warmup_epochs(); position > warmup) {
        const double angle = std::numbers::pi * (position - warmup) / (epochs - warmup);
        return std::lerp(schedule.min_factor(), 1, (1 + std::cos(angle)) / 2);
      }
      break;
    case v1::Schedule::CONSTANT:
      break;
  }
  return 1;
}

}  // namespace

double LrFactor(const v1::Schedule& schedule, double epochs, double from, double to) {
  const double warmup = to < schedule.warmup_epochs() ? to / schedule.warmup_epochs() : 1;
  return warmup * Decay(schedule, epochs, from);
}

}  // namespace accrual

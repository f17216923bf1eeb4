#include "client/stall_watch.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <optional>
#include <utility>

#include "client/thread_stack.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"

namespace accrual {
namespace {

constexpr std::chrono::duration<double> kTick(0.1);

bool IsTraced() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("TracerPid:")) return !line.ends_with("\t0");
  }
  return false;
}

}  // namespace

StallWatch::Working::Working(StallWatch* watch, const v1::Lease& lease, ArrivingWeights* weights)
    : watch_(lease.warn_seconds() > 0 ? watch : nullptr) {
  if (watch_ == nullptr) return;
  const Step step{ThisThread(), lease.id(), lease.warn_seconds(), lease.hang_seconds(), weights};
  const std::lock_guard lock(watch_->mutex_);
  step_ = watch_->steps_.insert(watch_->steps_.end(), step);
}

StallWatch::Working::~Working() {
  if (watch_ == nullptr) return;
  const std::lock_guard lock(watch_->mutex_);
  watch_->steps_.erase(step_);
}

StallWatch::StallWatch(Callbacks callbacks)
    : callbacks_(std::move(callbacks)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void StallWatch::Progress() {
  const pid_t thread = ThisThread();
  const std::lock_guard lock(mutex_);
  const auto own = std::ranges::find(steps_, thread, &Step::thread);
  if (own == steps_.end()) return;
  for (Step& step : steps_) {
    if (step.weights != own->weights) continue;
    step.seconds = 0;
    step.fresh = true;
  }
}

void StallWatch::SpareWhile(std::function<bool()> waits) {
  const std::lock_guard lock(mutex_);
  also_waits_ = std::move(waits);
}

void StallWatch::Run(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  while (!hung_) {
    const Stopwatch asleep;
    sleeper.wait_for(lock, stop, kTick, [] { return false; });
    if (stop.stop_requested()) return;
    // After a longer gap, the whole process stood still.
    Tick(std::min(asleep.seconds(), 4 * kTick.count()));
  }
}

void StallWatch::Tick(double passed) {
  std::optional<Step> worst;
  bool debugged = false;
  {
    const std::lock_guard lock(mutex_);
    for (Step& step : steps_) {
      if (step.seconds + passed > step.warn_seconds) debugged = debugged || IsTraced();
      const bool waits = waiting_ > 0 || (also_waits_ && also_waits_()) ||
                         (step.weights != nullptr && !step.weights->settled());
      const bool spared = debugged && step.seconds > step.warn_seconds;
      if (!std::exchange(step.fresh, false) && !waits && !spared) step.seconds += passed;
      if (!worst || step.seconds > worst->seconds) worst = step;
    }
  }
  seconds_since_told_ += passed;
  if (!worst) return;

  const bool stalled = worst->seconds > worst->warn_seconds;
  const bool told_of_stall = !told_.stack().empty();
  if (stalled ? !told_of_stall || told_.lease() != worst->lease || told_.debugged() != debugged
              : told_of_stall || seconds_since_told_ > worst->warn_seconds / 2) {
    told_.set_lease(worst->lease);
    told_.set_stack(stalled ? StackOf(worst->thread) : "");
    told_.set_debugged(debugged);
    seconds_since_told_ = 0;
    v1::ClientMessage message;
    *message.mutable_stall() = told_;
    callbacks_.tell(message);
  } else if (!debugged && worst->hang_seconds > 0 && worst->seconds > worst->hang_seconds) {
    hung_ = true;
    if (!callbacks_.on_hang) return;
    callbacks_.on_hang(absl::StrCat(
        "this worker's work has hung for ", FormatDuration(worst->seconds),
        ", so it ends. The server's log says where; raise its --hang-timeout if the work is only "
        "slow"));
  }
}

}  // namespace accrual

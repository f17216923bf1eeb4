#include "common/store/patience.h"

#include <algorithm>
#include <random>
#include <thread>

namespace accrual {

absl::Status Retry(const Patience& patience, absl::FunctionRef<absl::Status()> attempt) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kLongestPause(2000);
  const Clock::time_point deadline = Clock::now() + patience.total;
  for (std::chrono::milliseconds most(40);; most = std::min(2 * most, kLongestPause)) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status)) return status;
    // Random, so that the workers whom one outage has stopped do not all return at once.
    const auto pause = most / 2 + most * (std::random_device()() % 512) / 1024;
    if (Clock::now() + pause > deadline) return status;
    if (patience.keep_trying && !patience.keep_trying(status)) return status;
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace accrual

#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <chrono>
#include <functional>

namespace accrual {

// How long one call to a store keeps trying.
struct Patience {
  // A call to a store that is down fails within seconds.
  static Patience Brief() { return {std::chrono::seconds(2), std::chrono::seconds(3), nullptr}; }
  // A call outlasts an outage.
  static Patience Long() { return {std::chrono::minutes(10), std::chrono::seconds(20), nullptr}; }

  // No attempt begins later than this after the first.
  std::chrono::milliseconds total;
  // An attempt fails once no byte has moved for this long.
  std::chrono::seconds silence;
  // If set, it sees each failure that would be tried again, on the caller's thread. False ends the
  // call with that failure.
  std::function<bool(const absl::Status&)> keep_trying;
};

// Repeats `attempt` while it fails with kUnavailable, with growing pauses of at most 2 s.
absl::Status Retry(const Patience& patience, absl::FunctionRef<absl::Status()> attempt);

}  // namespace accrual

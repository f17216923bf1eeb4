// How long a shard's two servers wait for each other, as shares of --lease.
#pragma once

#include <absl/status/status.h>
#include <absl/strings/str_format.h>

namespace accrual {

inline constexpr double kHeartbeatLeases = 0.1;

// When the two cannot reach each other, the one that the workers can reach should win the next
// term. So a primary that hears workers drops its standby before that would take over, and one that
// hears none waits until well after.
inline constexpr double kDropLeases = 0.4;
inline constexpr double kTakeOverLeases = 0.5;
inline constexpr double kDropUnheardLeases = 1;
// Workers send heartbeats every 0.2.
inline constexpr double kWorkersHeardLeases = 0.3;
// The holder of a term shows that it is alive every 0.2.
inline constexpr double kOwnAddressLeases = 0.35;

inline absl::Status SilentFor(double seconds) {
  return absl::UnavailableError(absl::StrFormat("it was silent for %.1f s", seconds));
}

}  // namespace accrual

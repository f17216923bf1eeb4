#pragma once

#include <absl/status/status.h>

namespace accrual {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitInterrupted = 75;

inline int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  if (absl::IsInvalidArgument(status)) return kExitBadInput;
  return absl::IsCancelled(status) ? kExitInterrupted : kExitFailed;
}

// For a child that has already said why: the status has no message, so nothing more is printed.
inline absl::Status StatusOfExitCode(int code) {
  if (code == kExitDone) return absl::OkStatus();
  if (code == kExitBadInput) return absl::InvalidArgumentError("");
  return code == kExitInterrupted ? absl::CancelledError("") : absl::UnknownError("");
}

}  // namespace accrual

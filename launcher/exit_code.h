#pragma once

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include <string>
#include <string_view>

namespace accrual {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;
// Of a worker. python/accrual/_sentinel.py and deploy/slurm/train.sbatch have the same number.
inline constexpr int kExitHung = 62;
// Of a worker that an audit has barred, and that must not be started again.
inline constexpr int kExitFaulty = 63;
// Of a server whose standby has taken over. Started again, it becomes the standby.
inline constexpr int kExitReplaced = 64;
// Of a server whose results are only on its own disk. python/accrual/_own_server.py has it too.
inline constexpr int kExitNotUploaded = 74;
inline constexpr int kExitInterrupted = 75;

inline constexpr std::string_view kExitCodePayload = "accrual/exit-code";

// For an error whose code the user has chosen.
inline absl::Status WithExitCode(absl::Status status, int code) {
  status.SetPayload(kExitCodePayload, absl::Cord(std::to_string(code)));
  return status;
}

inline int ExitCodeOf(const absl::Status& status) {
  if (const auto code = status.GetPayload(kExitCodePayload)) return std::stoi(std::string(*code));
  if (status.ok()) return kExitDone;
  if (absl::IsInvalidArgument(status)) return kExitBadInput;
  return absl::IsCancelled(status) ? kExitInterrupted : kExitFailed;
}

// For a child that has already printed its error: the status has no message, so nothing more is
// printed.
inline absl::Status StatusOfExitCode(int code) {
  if (code == kExitDone) return absl::OkStatus();
  if (code == kExitBadInput) return absl::InvalidArgumentError("");
  if (code == kExitNotUploaded) return WithExitCode(absl::UnknownError(""), code);
  return code == kExitInterrupted ? absl::CancelledError("") : absl::UnknownError("");
}

}  // namespace accrual

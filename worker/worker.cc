#include "worker/worker.h"

#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"

namespace accrual {

absl::Status RunWorker(Redialer redialer, const Hardware& hardware, const WorkerOptions& options) {
  WorkerMemory memory;
  absl::Status loss;
  bool connected = true;
  while (true) {
    const absl::StatusOr<std::unique_ptr<Connection>> leader = redialer.Next(options.stop);
    if (absl::IsDeadlineExceeded(leader.status()) && !loss.ok()) {
      return Annotate(leader.status(), absl::StrCat("lost the server (", loss.message(), ")"));
    }
    RETURN_IF_ERROR(leader.status());
    const SessionEnd end = RunSession(**leader, hardware, options, memory);
    if (!end.retry) return end.status;
    if (options.stop.stop_requested()) return absl::CancelledError("interrupted");
    // The patience runs from the first of the sessions that came to nothing.
    if (std::exchange(connected, end.connected) || connected) redialer.Renew();
    if (std::exchange(loss, end.status) != end.status || end.connected) {
      spdlog::info("lost the server: {}; joining again", Printable(loss.message()));
    }
  }
}

}  // namespace accrual

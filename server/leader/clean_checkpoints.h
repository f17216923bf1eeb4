// Record.clean: for each host, a checkpoint from before its first contribution. Hardware outlives a
// worker's process, so it goes by hosts.
#pragma once

#include <cstdint>
#include <optional>

#include "server/checkpoint/fault_log.h"
#include "server/leader/auditor.h"

namespace accrual {

inline constexpr int kMaxCleanCheckpoints = 4;

inline CheckpointId IdOf(const v1::CleanCheckpoint& clean) {
  return {clean.incarnation(), clean.version()};
}

// Before a contribution of that host is added. `newest` is the newest checkpoint, if all is known
// of it.
void NoteContribution(uint64_t host, const std::optional<v1::CleanCheckpoint>& newest,
                      v1::Record& record);

// Logs what follows from an audit's finding, and returns it with the checkpoint to return to.
v1::Faults::Fault DescribeFault(const v1::Record& record, const Auditor::Identity& faulty,
                                int64_t incarnation);

// Both are for the summary.
void NoteFaults(const FaultLog& faults, v1::Record& record);
void NoteNoCleanCheckpoint(v1::Record& record);

}  // namespace accrual

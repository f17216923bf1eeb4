#include "server/shard/pull_queue.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/net/row_messages.h"

namespace accrual {
namespace {

// Of one worker. They would bring it 8 GiB of rows.
constexpr int kMaxWaitingPulls = 4096;

}  // namespace

absl::Status PullQueue::Add(WorkerId worker, v1::Pull pull) {
  RETURN_IF_ERROR(tables_.Check(pull));
  if (std::ranges::count(pulls_, worker, [](const auto& entry) { return entry.first; }) >=
      kMaxWaitingPulls) {
    return Violation("too many of its pulls are waiting");
  }
  pulls_.emplace_back(worker, std::move(pull));
  return absl::OkStatus();
}

// One for an older version gets the current rows: under ASP they are only fresher, and under BSP
// another worker has answered that lease, so the result is discarded.
void PullQueue::Answer(int64_t version, WorkerTable& workers) {
  std::erase_if(pulls_, [&](const auto& entry) {
    const auto& [worker, pull] = entry;
    const WorkerTable::Peer* peer = workers.Find(worker);
    if (peer == nullptr) return true;
    if (pull.version() % kUncompressed > version) return false;
    v1::ServerMessage message;
    message.mutable_pulled()->set_id(pull.id());
    const HostBuffer values = tables_.Read(pull);
    if (std::optional<v1::Loan> loan = peer->stream->Lend(values)) {
      *message.mutable_pulled()->mutable_loan() = *std::move(loan);
    } else {
      message.mutable_pulled()->set_values(CordOf(values));
    }
    peer->stream->Send(std::move(message), {});
    return true;
  });
}

}  // namespace accrual

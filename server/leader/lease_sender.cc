#include "server/leader/lease_sender.h"

#include <algorithm>
#include <map>

#include "common/job/job.h"
#include "server/leader/script_lease.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

// A worker that is further behind gets the whole weights instead of sparse changes.
constexpr int kMaxRoundsOfChanges = 4;

}  // namespace

int64_t LeaseSender::BytesOf(const Codec& codec) const {
  size_t bytes = 0;
  for (const v1::Shard& shard : shards_.ranges()) {
    bytes += shard.statistics() * sizeof(float) +
             EncodedBytes(codec, SizeOf(shard) - shard.statistics());
  }
  return static_cast<int64_t>(bytes);
}

v1::Lease LeaseSender::LeaseFor(const Grant& grant) const {
  constexpr int kMaxLookahead = 256;
  const WorkerTable::Peer& peer = *workers_.Find(grant.worker);
  v1::Lease lease = scheduler_.Describe(
      grant, std::clamp(peer.ready ? peer.ready->lookahead() : 0, 0, kMaxLookahead));
  // The slot's next rows are for its own worker.
  for (int i = 0; grant.superseded && i < lease.assignments_size(); ++i) {
    lease.mutable_assignments(i)->clear_next_rows();
    lease.mutable_assignments(i)->clear_ahead();
  }
  if (!IsExternal(plan_.job())) return lease;
  const int64_t round = grant.kind == v1::Lease::TRAIN ? grant.round : scheduler_.slowest_round();
  DescribeToScript(plan_, shards_.own().position(), record_, StepOf(round), lease);
  return lease;
}

void LeaseSender::Send(const std::vector<Grant>& grants, const Validation* validation) {
  if (grants.empty()) return;
  const v1::Lease::Kind kind = grants.front().kind;
  // A validation scores the weights that are written, and not those that travel for training.
  const bool uncompressed = kind != v1::Lease::TRAIN &&
                            plan_.job().training().compression() != v1::Training::Compression::NONE;
  const int64_t version = shards_.served_version() + (uncompressed ? kUncompressed : 0);
  std::map<WorkerId, v1::ServerMessage> messages;
  for (const Grant& grant : grants) {
    v1::Lease& lease = *messages[grant.worker].add_leases() = hangs_.Watch(grant, LeaseFor(grant));
    lease.set_version(version);
    if (kind != v1::Lease::SCORE || validation == nullptr) continue;
    lease.mutable_outputs()->Assign(validation->outputs().begin(), validation->outputs().end());
  }
  for (auto& [id, message] : messages) {
    const WorkerTable::Peer& peer = *workers_.Find(id);
    if (kind == v1::Lease::SCORE || peer.version_sent == version) {
      peer.stream->Send(std::move(message), {});
    } else {
      SendWithWeights(id, std::move(message), version);
    }
  }
}

void LeaseSender::SendWithWeights(WorkerId id, v1::ServerMessage leases, int64_t version) {
  WorkerTable::Peer& peer = *workers_.Find(id);
  peer.leases = std::move(leases);
  const int64_t before = std::exchange(peer.version_sent, version);
  const v1::Training& training = plan_.job().training();
  const int64_t rounds_behind =
      (version - std::max<int64_t>(before, 0)) / (SumsRounds(plan_.job()) ? 1 : plan_.slots());
  const bool whole = before < 0 || before >= kUncompressed || rounds_behind > kMaxRoundsOfChanges;
  const bool uncompressed = version >= kUncompressed;
  const Codec codec = uncompressed ? Codec() : PullCodec(training, whole);
  record_.set_bytes_pulled(record_.bytes_pulled() + BytesOf(codec));
  v1::Order order;
  order.mutable_serve()->set_worker(id);
  order.mutable_serve()->set_version(shards_.served_version());
  order.mutable_serve()->set_whole(whole);
  order.mutable_serve()->set_uncompressed(uncompressed);
  shards_.OrderAll(order);
}

}  // namespace accrual

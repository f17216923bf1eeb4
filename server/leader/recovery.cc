#include "server/leader/recovery.h"

#include <absl/algorithm/container.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/tensor/chunks.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

std::set<int> HoldersOf(const CheckpointName& name, const Followers& followers) {
  std::set<int> holders;
  for (const auto& [index, member] : followers.members()) {
    if (name.shards == followers.shards() &&
        absl::c_linear_search(member.offer.holdings().files(), name.OfShard(index).file())) {
      holders.insert(index);
    }
  }
  return holders;
}

bool HeldByAllFollowers(const CheckpointName& name, const Followers& followers) {
  return name.shards == followers.shards() &&
         std::ssize(HoldersOf(name, followers)) == followers.shards() - 1;
}

bool IsUsable(const CheckpointName& name, const CheckpointNames& names,
              const Followers& followers) {
  return name.shard == 0 && (HasAllShards(names, name) || HeldByAllFollowers(name, followers));
}

// Leaves out those that are void or were passed over, unless no other is usable.
absl::StatusOr<CheckpointNames> ListCandidates(ShardStore& store, const Followers& followers,
                                               const FaultLog& faults) {
  ASSIGN_OR_RETURN(const CheckpointNames all, store.files().ListUsable());
  CheckpointNames names = all;
  std::erase_if(names, [&](const CheckpointName& name) {
    return faults.Voids(name.id) || store.PassedOver(name.id);
  });
  const auto usable = [&](const CheckpointName& name) { return IsUsable(name, names, followers); };
  return std::ranges::any_of(names, usable) ? names : all;
}

void Refuse(Followers& followers, int index, const absl::Status& reason) {
  spdlog::error("{}", reason.message());
  followers.Remove(index, reason);
}

bool RefuseForeign(uint64_t run, Followers& followers) {
  for (int index = 1; index < followers.shards(); ++index) {
    const v1::Holdings& holdings = followers.members().at(index).offer.holdings();
    if (holdings.run() == 0 || holdings.run() == run || holdings.files().empty()) continue;
    Refuse(followers, index,
           BadInput("shard ", index, " holds the checkpoints of another run than shard 0; start ",
                    "each on this run's --out folder, or start shard 0 with --overwrite"));
  }
  return !followers.complete();
}

// A follower can be one checkpoint of an incarnation ahead, which shard 0 died before writing. It
// can also hold any that are older than shard 0's last incarnation, if it missed an order to prune.
absl::Status CheckNotBehind(ShardStore& store, const Followers& followers) {
  ASSIGN_OR_RETURN(const CheckpointNames own, store.files().ListAll());
  CheckpointId newest;
  for (const CheckpointName& name : own) {
    if (name.shard == 0) newest = name.id;
  }
  for (const auto& [index, member] : followers.members()) {
    std::set<int64_t> ahead;
    for (const std::string& file : member.offer.holdings().files()) {
      const CheckpointId id = CheckpointId::Of(file);
      if (id <= newest || id.incarnation < store.incarnation()) continue;
      if (ahead.insert(id.incarnation).second) continue;
      return BadInput("shard ", index, " is at update ", FormatCount(id.version),
                      ", and shard 0's folder only at ", FormatCount(newest.version),
                      "; start shard 0 on the run's latest --out folder, or remove the other ",
                      "shards' newer checkpoints");
    }
  }
  return absl::OkStatus();
}

// Refuses the followers whose lack of state would cost the job its newest checkpoint, and, if there
// is no checkpoint to go on from, those that hold none of shard 0's.
bool RefuseStateless(const std::vector<CheckpointName>& own, bool any_usable,
                     Followers& followers) {
  std::set<int> holders;
  for (const CheckpointName& name : own) holders.merge(HoldersOf(name, followers));
  bool refused = false;
  for (int index = 1; index < followers.shards(); ++index) {
    const bool has_state = followers.members().at(index).offer.holdings().incarnation() > 0;
    if (holders.contains(index) || (has_state && any_usable)) continue;
    Refuse(followers, index,
           BadInput(
               "shard ", index, " came back without a good checkpoint, while shard 0 is at update ",
               FormatCount(own.back().id.version), "; start it on the --out folder that holds ",
               own.back().OfShard(index).path(), ", or start shard 0 with --overwrite"));
    refused = true;
  }
  return refused;
}

}  // namespace

int64_t NextIncarnation(const v1::Holdings& own, const Followers& followers) {
  int64_t latest = own.incarnation();
  for (const auto& [index, member] : followers.members()) {
    latest = std::max(
        {latest, member.offer.holdings().incarnation(), member.offer.memory().incarnation()});
  }
  return latest + 1;
}

absl::Status CheckFollowersAreNew(const Followers& followers, const Disk& disk) {
  for (const auto& [index, member] : followers.members()) {
    if (member.offer.holdings().files().empty()) continue;
    return BadInput("shard ", index, " holds checkpoints of a run, and ", disk.PathOf(""),
                    " has none; start shard 0 on that run's --out folder, or replace the run with ",
                    "--overwrite");
  }
  return absl::OkStatus();
}

std::optional<v1::Memory> CommonMemory(const v1::Memory& own, const Followers& followers) {
  std::vector<v1::Memory> all = {own};
  for (const auto& [index, member] : followers.members()) all.push_back(member.offer.memory());
  const v1::Memory newest = std::ranges::max(all, {}, &v1::Memory::version);
  const auto reaches = [&](const v1::Memory& each) { return Reaches(each, newest); };
  return std::ranges::all_of(all, reaches) ? std::optional(newest) : std::nullopt;
}

std::optional<v1::Memory> MemoryAfterHeld(Shard& own, const std::vector<v1::Shard>& ranges,
                                          const Followers& followers) {
  const v1::Memory before = own.memory().value_or(v1::Memory());
  if (before.held_version() == 0) return std::nullopt;
  HeldUpdates held(own.start(), ranges);
  absl::Status fit;
  for (const v1::Report& report : own.HeldReports())
    fit.Update(held.Add(0, report.held(), own.updates_due()));
  for (const auto& [index, member] : followers.members()) {
    // One that has applied them has their commit, and its reports are of the next updates.
    if (member.offer.memory().version() != before.version()) return std::nullopt;
    for (const v1::Report::Held& report : member.held)
      fit.Update(held.Add(index, report, own.updates_due()));
  }
  if (!fit.ok() || !held.complete()) return std::nullopt;
  v1::Memory after;
  after.set_run(before.run());
  after.set_version(before.held_version());
  after.set_made_in(before.incarnation());
  *after.mutable_commit() = held.Take(own.updates_due());
  return CommonMemory(after, followers);
}

absl::Status CatchUpWithCheckpoint(const CheckpointStore& store, CheckpointId state,
                                   v1::Record& record) {
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> newest, store.NewestManifest());
  if (!newest || newest->incarnation() < state.incarnation ||
      newest->position().version() != state.version) {
    return absl::OkStatus();
  }
  if (newest->record().epochs_ended() > record.epochs_ended() ||
      newest->record().validated_version() > record.validated_version()) {
    record = newest->record();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<CheckpointId>> UsableCheckpoints(ShardStore& store,
                                                            const Followers& followers,
                                                            const FaultLog& faults) {
  ASSIGN_OR_RETURN(const CheckpointNames names, ListCandidates(store, followers, faults));
  std::set<CheckpointId> ids;
  for (const CheckpointName& name : names) {
    if (IsUsable(name, names, followers)) ids.insert(name.id);
  }
  return std::vector(ids.begin(), ids.end());
}

absl::StatusOr<std::optional<Recovery>> Recover(ShardStore& shard_store, Followers& followers,
                                                const FaultLog& faults, bool overwrite) {
  CheckpointStore& store = shard_store.files();
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> newest, store.NewestManifest());
  if (newest && !overwrite && RefuseForeign(newest->run(), followers)) return std::nullopt;
  // Each iteration but the last sets a damaged file aside.
  while (true) {
    ASSIGN_OR_RETURN(const CheckpointNames names, ListCandidates(shard_store, followers, faults));
    std::vector<CheckpointName> own;
    std::vector<CheckpointName> usable;
    for (const CheckpointName& name : names) {
      if (name.shard > 0) continue;
      own.push_back(name);
      if (IsUsable(name, names, followers)) usable.push_back(name);
    }
    if (!own.empty() && (usable.empty() || usable.back().id != own.back().id)) {
      if (own.back().shards != followers.shards()) {
        RETURN_IF_ERROR(store.CheckGathered());
      } else if (RefuseStateless(own, !usable.empty(), followers)) {
        return std::nullopt;
      }
    }
    if (usable.empty()) return store.NoneIsGood();

    const CheckpointName& name = usable.back();
    absl::StatusOr<Checkpoint> checkpoint =
        HeldByAllFollowers(name, followers) ? store.Load(name) : store.LoadWhole(name);
    if (absl::IsDataLoss(checkpoint.status())) continue;
    RETURN_IF_ERROR(checkpoint.status());
    RETURN_IF_ERROR(CheckNotBehind(shard_store, followers));
    if (name.id != own.back().id) WarnOfIncomplete(own.back());
    Recovery recovery{name, *std::move(checkpoint), HoldersOf(name, followers), {}};
    for (const CheckpointName& older : usable) {
      if (recovery.kept.empty() || recovery.kept.back() != older.id)
        recovery.kept.push_back(older.id);
    }
    return recovery;
  }
}

v1::Order::Start StartOrder(const v1::Manifest& manifest) {
  v1::Order::Start start;
  *start.mutable_job() = manifest.job();
  *start.mutable_graph() = manifest.graph();
  start.set_rows(manifest.record().train_data().rows());
  start.set_run(manifest.run());
  start.set_incarnation(manifest.incarnation());
  *start.mutable_position() = manifest.position();
  return start;
}

Checkpoint Distribute(Recovery recovery, const v1::Order::Start& start,
                      const std::vector<v1::Shard>& shards, const Followers& followers) {
  auto& [manifest, buffers, rows, more_rows] = recovery.checkpoint;
  for (const v1::Shard& shard : shards | std::views::drop(1)) {
    v1::Order order;
    *order.mutable_start() = start;
    if (recovery.holders.contains(shard.index())) {
      order.mutable_start()->set_file(recovery.name.OfShard(shard.index()).file());
      followers.Order(shard.index(), order);
      continue;
    }
    order.mutable_start()->set_buffers(static_cast<int>(buffers.size()));
    followers.Order(shard.index(), order);
    for (const RowBlock& block : rows) {
      if (!Buckets().Part(shard.index(), shard.count()).Overlaps(block.buckets())) continue;
      order.set_row_block(ToCord(block));
      followers.Order(shard.index(), order);
    }
    for (const HostBuffer& buffer : buffers) {
      ForEachChunk(buffer.Slice(shard.begin(), shard.end()), [&](v1::Chunk chunk) {
        *order.mutable_state() = std::move(chunk);
        followers.Order(shard.index(), order);
      });
    }
  }
  for (HostBuffer& buffer : buffers) {
    // A copy, so that the other shards' parts are freed once they are sent.
    if (buffer.size() > SizeOf(shards[0])) buffer = buffer.Slice(0, shards[0].end()).Copy();
  }
  // They hold other buckets than shard 0 now has.
  if (recovery.name.shards != followers.shards()) manifest.clear_row_files();
  return std::move(recovery.checkpoint);
}

}  // namespace accrual

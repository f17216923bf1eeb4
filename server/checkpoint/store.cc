#include "server/checkpoint/store.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/checkpoint/fault_log.h"

namespace accrual {
namespace {

// Shard 0 also removes what was gathered from another number of shards.
absl::Status RemoveOld(Disk& disk, const v1::Order::Prune& order, const RowFiles& in_use, int shard,
                       int shards) {
  ASSIGN_OR_RETURN(const std::vector<std::string> files, disk.List(kCheckpointFolder));
  const auto remove = [&](const std::string& file) {
    return disk.Remove(absl::StrCat(kCheckpointFolder, "/", file));
  };
  std::set<CheckpointId> keep;
  for (const std::string& file : order.keep()) keep.insert(CheckpointId::Of(file));
  std::set<std::string> row_files;
  std::vector<CheckpointName> staying;
  for (const std::string& file : files) {
    const std::string_view stem = WithoutRowSuffix(file);
    const std::optional<CheckpointName> name =
        CheckpointName::Parse(absl::StripSuffix(stem, kPartialSuffix));
    if (!name || (name->shard != shard && (shard > 0 || name->shards == shards))) continue;
    const bool old = name->id <= CheckpointId::Of(order.through());
    if (stem != file) {
      if (old) row_files.insert(file);
    } else if (old && (!keep.contains(name->id) || file.ends_with(kPartialSuffix))) {
      RETURN_IF_ERROR(remove(file));
    } else if (!file.ends_with(kPartialSuffix)) {
      staying.push_back(*name);
    }
  }
  for (const v1::RowFile& file : in_use) row_files.erase(file.name());
  for (size_t i = 0; i < staying.size() && !row_files.empty(); ++i) {
    // Training may be waiting for this thread, so it must not wait for a store.
    if (!disk.HasHeadAtHand(staying[i].path())) return absl::OkStatus();
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(disk, staying[i]);
    // It may be readable again later, so all stay until it has been pruned itself.
    if (!manifest.ok()) return absl::OkStatus();
    for (const v1::RowFile& file : manifest->row_files()) row_files.erase(file.name());
  }
  for (const std::string& file : row_files) RETURN_IF_ERROR(remove(file));
  return absl::OkStatus();
}

}  // namespace

std::string IncarnationFile(int shard) {
  return absl::StrCat(kCheckpointFolder, "/incarnation.", shard);
}

bool HasServedFrom(const Disk& disk, int shard) {
  return disk.Has(LockFile(shard)) || disk.Has(absl::StrCat(kTermsFolder, "/", shard));
}

bool HasAllShards(const CheckpointNames& names, const CheckpointName& any) {
  return std::ranges::all_of(std::views::iota(0, any.shards),
                             [&](int shard) { return names.contains(any.OfShard(shard)); });
}

void WarnOfIncomplete(const CheckpointName& name) {
  spdlog::warn("not every shard has a good file of update {}; looking for an earlier checkpoint",
               FormatCount(name.id.version));
}

absl::StatusOr<CheckpointNames> CheckpointStore::ListAll() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> files, disk_.List(kCheckpointFolder));
  CheckpointNames names;
  for (const std::string& file : files) {
    if (const std::optional<CheckpointName> name = CheckpointName::Parse(file)) names.insert(*name);
  }
  return names;
}

absl::StatusOr<CheckpointNames> CheckpointStore::ListUsable() const {
  ASSIGN_OR_RETURN(CheckpointNames names, ListAll());
  for (const CheckpointName& name : set_aside_) names.erase(name);
  return names;
}

void CheckpointStore::SetAside(const CheckpointName& name, const absl::Status& reason) {
  spdlog::warn("{}; looking for an earlier checkpoint", Printable(reason.message()));
  set_aside_.insert(name);
}

absl::Status CheckpointStore::SetAsideAsForeign(const CheckpointName& name) {
  absl::Status reason = absl::DataLossError(disk_.PathOf(name.path()) +
                                            " belongs to another run than shard 0's file");
  SetAside(name, reason);
  return reason;
}

absl::StatusOr<Checkpoint> CheckpointStore::Load(const CheckpointName& name) {
  absl::StatusOr<Checkpoint> checkpoint = ReadCheckpoint(disk_, name);
  if (absl::IsDataLoss(checkpoint.status())) SetAside(name, checkpoint.status());
  return checkpoint;
}

absl::StatusOr<Checkpoint> CheckpointStore::LoadWhole(const CheckpointName& any) {
  ASSIGN_OR_RETURN(Checkpoint part, Load(any.OfShard(0)));
  if (any.shards == 1) return part;
  Checkpoint whole{part.manifest, std::vector<HostBuffer>(part.buffers.size())};
  const int64_t size = whole.manifest.graph().size();
  for (HostBuffer& buffer : whole.buffers) buffer = HostBuffer::Allocate(size);
  int64_t filled = 0;
  for (int shard = 0; shard < any.shards; ++shard) {
    if (shard > 0) {
      ASSIGN_OR_RETURN(part, Load(any.OfShard(shard)));
    }
    const v1::Shard& range = part.manifest.shard();
    if (part.manifest.run() != whole.manifest.run() ||
        part.buffers.size() != whole.buffers.size() || range.begin() != filled ||
        range.end() > size || (shard == any.shards - 1 && range.end() < size)) {
      return SetAsideAsForeign(any.OfShard(shard));
    }
    for (size_t i = 0; i < part.buffers.size(); ++i) {
      std::ranges::copy(part.buffers[i].span(), whole.buffers[i].data() + filled);
    }
    whole.rows.insert(whole.rows.end(), part.rows.begin(), part.rows.end());
    filled = range.end();
  }
  whole.manifest.clear_row_files();
  whole.manifest.mutable_shard()->set_count(1);
  whole.manifest.mutable_shard()->set_end(size);
  return whole;
}

absl::StatusOr<Checkpoint> CheckpointStore::LoadNewestWhole() {
  RETURN_IF_ERROR(CheckGathered());
  ASSIGN_OR_RETURN(const CheckpointNames names, ListUsable());
  ASSIGN_OR_RETURN(const FaultLog faults, FaultLog::Read(disk_));
  for (const CheckpointName& name : std::views::reverse(names)) {
    if (name.shard > 0 || faults.Voids(name.id)) continue;
    if (!HasAllShards(names, name)) {
      WarnOfIncomplete(name);
      continue;
    }
    absl::StatusOr<Checkpoint> whole = LoadWhole(name);
    if (!absl::IsDataLoss(whole.status())) return whole;
  }
  return NoneIsGood();
}

absl::StatusOr<std::optional<v1::Manifest>> CheckpointStore::NewestManifest() const {
  ASSIGN_OR_RETURN(const CheckpointNames names, ListUsable());
  for (const CheckpointName& name : std::views::reverse(names)) {
    if (name.shard > 0) continue;
    absl::StatusOr<v1::Manifest> manifest = ReadManifest(disk_, name);
    if (!absl::IsDataLoss(manifest.status())) return manifest;
  }
  return std::nullopt;
}

absl::Status CheckpointStore::CheckGathered() const {
  ASSIGN_OR_RETURN(const CheckpointNames names, ListAll());
  if (names.empty()) return absl::OkStatus();
  const CheckpointName newest = *names.rbegin();
  // A kill may have kept a shard from writing the newest.
  const auto older = names.lower_bound({newest.id, 0, 0});
  const CheckpointName previous{older == names.begin() ? newest.id : std::prev(older)->id,
                                newest.shards};
  for (int shard = 0; shard < newest.shards; ++shard) {
    if (!HasServedFrom(disk_, shard) && !names.contains(newest.OfShard(shard)) &&
        !names.contains(previous.OfShard(shard))) {
      return BadInput(disk_.PathOf(kCheckpointFolder), " has no recent file of shard ", shard,
                      " of ", newest.shards, ", such as ", newest.OfShard(shard).file(),
                      "; copy every shard's checkpoint files into it, or resume on ", newest.shards,
                      " servers");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointStore::NoneIsGood() const {
  return BadInput(
      disk_.PathOf(kCheckpointFolder), " holds no checkpoint that is whole and good; ",
      "restore one from a copy, or else the job must be trained again, with --overwrite");
}

// Brings an event from an upload's thread to the server's. An upload may outlast both of those.
struct ShardStore::Courier {
  explicit Courier(const Runtime& to) : runtime(&to) {}

  void Deliver(const event::Saved& saved) {
    const std::lock_guard lock(mutex);
    if (runtime != nullptr) runtime->background([saved] { return saved; });
  }

  std::mutex mutex;
  const Runtime* runtime;  // Null once the store is gone.
};

ShardStore::ShardStore(const Runtime& runtime, int shard, int shards)
    : runtime_(runtime),
      shard_(shard),
      shards_(shards),
      files_(runtime.disk),
      courier_(std::make_shared<Courier>(runtime)) {
  const absl::StatusOr<Bytes> text = runtime.disk.Read(IncarnationFile(shard_));
  std::vector<std::string_view> words =
      absl::StrSplit(text.ok() ? text->view : "", absl::ByAnyChar(" \n"));
  words.resize(4);
  if (!absl::SimpleAtoi(words[0], &incarnation_) || !absl::SimpleHexAtoi(words[1], &run_)) {
    incarnation_ = 0;
    run_ = 0;
  }
  const std::optional<CheckpointName> from = CheckpointName::Parse(words[3]);
  if (from && absl::SimpleAtoi(words[2], &returned_in_)) returned_to_ = from->id;
}

ShardStore::~ShardStore() {
  const std::lock_guard lock(courier_->mutex);
  courier_->runtime = nullptr;
}

absl::StatusOr<v1::Holdings> ShardStore::Holdings() const {
  RETURN_IF_ERROR(runtime_.disk.Refresh());
  ASSIGN_OR_RETURN(const CheckpointNames all, files_.ListAll());
  ASSIGN_OR_RETURN(const CheckpointNames usable, files_.ListUsable());
  v1::Holdings holdings;
  holdings.set_run(run_);
  holdings.set_incarnation(incarnation_);
  for (const CheckpointName& name : all) {
    if (shard_ > 0 && name.shard != shard_) continue;
    holdings.set_incarnation(std::max(holdings.incarnation(), name.id.incarnation));
    if (usable.contains(name)) holdings.add_files(name.file());
  }
  return holdings;
}

void ShardStore::Enter(uint64_t run, int64_t incarnation, std::optional<CheckpointId> from) {
  run_ = run;
  incarnation_ = incarnation;
  if (from) {
    returned_to_ = *from;
    returned_in_ = incarnation;
  }
  std::string text = absl::StrCat(incarnation, " ", absl::Hex(run), "\n");
  if (returned_in_ > 0)
    absl::StrAppend(&text, returned_in_, " ", CheckpointName{returned_to_}.file(), "\n");
  absl::Status status = runtime_.disk.Write(IncarnationFile(shard_), {text});
  status.Update(AwaitStored(runtime_.disk));
  if (!status.ok()) spdlog::warn("{}", Printable(status.message()));
}

void ShardStore::Save(Checkpoint checkpoint) const {
  runtime_.background([&disk = runtime_.disk, checkpoint = std::move(checkpoint),
                       courier = courier_]() -> std::optional<Event> {
    event::Saved saved{CheckpointName::Of(checkpoint.manifest).file(),
                       WriteCheckpoint(disk, checkpoint)};
    if (!saved.status.ok() || !disk.remote()) return saved;
    // Without waiting, since the tables of a best version pass through this thread too.
    disk.WhenStored([courier, file = saved.file](const absl::Status& stored) {
      courier->Deliver({file, stored});
    });
    return std::nullopt;
  });
}

void ShardStore::Prune(const v1::Order::Prune& order, const RowFiles& in_use) const {
  runtime_.background([&disk = runtime_.disk, order, in_use, shard = shard_, shards = shards_] {
    const absl::Status status = RemoveOld(disk, order, in_use, shard, shards);
    if (!status.ok()) spdlog::warn("{}", Printable(status.message()));
    return std::nullopt;
  });
}

}  // namespace accrual

#include "server/shard/shard_loader.h"

#include "common/base/status.h"
#include "server/schedule/shard_layout.h"

namespace accrual {

ShardLoader::ShardLoader(v1::Order::Start start, int index, int count, const Runtime& runtime)
    : start_(std::move(start)),
      range_(CutShards(start_.job().optimizer(), start_.graph(), count)[index]),
      runtime_(runtime),
      state_(start_, range_, runtime.table_memory) {}

absl::Status ShardLoader::Load(CheckpointStore& files) {
  const std::optional<CheckpointName> name = CheckpointName::Parse(start_.file());
  if (!name) return OrderDoesNotFit();
  ASSIGN_OR_RETURN(Checkpoint checkpoint, files.Load(*name));
  const v1::Manifest& manifest = checkpoint.manifest;
  if (manifest.run() != start_.run() || manifest.shard().begin() != range_.begin() ||
      manifest.shard().end() != range_.end()) {
    return files.SetAsideAsForeign(*name);
  }
  return state_.Load(std::move(checkpoint));
}

absl::Status ShardLoader::Receive(const v1::Order& order) {
  if (order.has_row_block()) {
    ASSIGN_OR_RETURN(const RowBlock block, FromCord(order.row_block()));
    return state_.tables->Load(block);
  }
  if (!order.has_state()) return OrderDoesNotFit();
  if (!assembler_.started()) assembler_ = ChunkAssembler(HostBuffer::Allocate(SizeOf(range_)));
  RETURN_IF_ERROR(assembler_.Add(order.state()).status());
  if (assembler_.complete()) state_.buffers.push_back(std::exchange(assembler_, {}).buffer());
  return absl::OkStatus();
}

std::unique_ptr<Shard> ShardLoader::Take() {
  if (std::ssize(state_.buffers) < std::max(start_.buffers(), 1)) return nullptr;
  return std::make_unique<Shard>(start_, range_, std::move(state_), runtime_);
}

}  // namespace accrual

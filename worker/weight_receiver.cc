#include "worker/weight_receiver.h"

#include "common/status.h"

namespace accrual {

WeightReceiver::WeightReceiver(std::vector<v1::Shard> shards, Device& device)
    : shards_(std::move(shards)),
      pool_(shards_.back().end(), [&device](size_t count) { return device.AllocateHost(count); }),
      sources_(shards_.size()) {}

const std::shared_future<Floats>& WeightReceiver::Expect(int64_t version) {
  if (std::exchange(version_, version) != version) {
    const std::lock_guard lock(mutex_);
    future_ = AtLocked(expected_++).promise.get_future();
  }
  return future_;
}

absl::Status WeightReceiver::Add(int shard, const v1::Chunk& chunk) {
  Source& source = sources_[shard];
  if (!source.assembler.started()) {
    if (shard == 0 && source.next == expected_) {
      return absl::InternalError("the server sent weights without a lease");
    }
    const std::lock_guard lock(mutex_);
    Floats& buffer = AtLocked(source.next).buffer;
    // As late as this, the pool can mostly reuse the previous version.
    if (!buffer) buffer = pool_.Acquire();
    source.assembler = ChunkAssembler(buffer.Slice(shards_[shard].begin(), shards_[shard].end()));
  }
  RETURN_IF_ERROR(source.assembler.Add(chunk));
  if (!source.assembler.complete()) return absl::OkStatus();
  source.assembler = {};
  const std::lock_guard lock(mutex_);
  // A version that all have sent is the oldest that is pending.
  if (++AtLocked(source.next++).parts == shards_.size()) {
    pending_.front().promise.set_value(std::move(pending_.front().buffer));
    pending_.pop_front();
    ++completed_;
  }
  return absl::OkStatus();
}

void WeightReceiver::Abandon() {
  const std::lock_guard lock(mutex_);
  for (Version& version : std::exchange(pending_, {})) version.promise.set_value({});
}

WeightReceiver::Version& WeightReceiver::AtLocked(int64_t index) {
  if (index - completed_ == std::ssize(pending_)) pending_.emplace_back();
  return pending_[index - completed_];
}

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <deque>
#include <memory>
#include <optional>

#include "common/net/row_messages.h"
#include "server/shard/shard_loader.h"
#include "server/standby/takeover.h"

namespace accrual {

// A standby's copy of its primary's shard, made of what a StandbyFeed sends.
class ShardCopy {
 public:
  // `runtime` must outlive the shard.
  ShardCopy(int index, int count, const Runtime& runtime)
      : index_(index), count_(count), runtime_(runtime) {}

  // Fails with kDataLoss if it cannot follow, and with kResourceExhausted if the tables have no
  // room.
  absl::Status Add(v1::Feed& feed);

  // Null until its dense buffers are here.
  const Shard* shard() const { return shard_.get(); }
  bool ready() const { return ready_; }
  // Requires that it is ready.
  void MoveTo(Takeover& takeover);

 private:
  absl::Status OnOrder(v1::Order& order);
  absl::Status OnGradient(v1::Feed& feed);
  absl::Status OnRecord(const std::string& bytes);

  const int index_;
  const int count_;
  const Runtime& runtime_;
  std::optional<ShardLoader> loader_;
  std::unique_ptr<Shard> shard_;
  BufferPool buffers_{0};
  ChunkAssembler values_;
  RowAssembler rows_;
  std::deque<Contribution> due_;
  // The preprocessing can be large, and stays out of the two records.
  std::optional<v1::Preprocessing> preprocessing_;
  v1::Record record_;
  v1::Record held_record_;
  bool ready_ = false;
};

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <memory>

#include "common/tensor/chunks.h"
#include "server/shard/shard.h"

namespace accrual {

// Makes a Shard from the file that an Order.Start names, or from the orders that follow it.
class ShardLoader {
 public:
  // `runtime` must outlive the shard.
  ShardLoader(v1::Order::Start start, int index, int count, const Runtime& runtime);

  // Both fail with kResourceExhausted if the tables have no room. This one fails with kDataLoss if
  // it has set the file aside.
  absl::Status Load(CheckpointStore& files);
  absl::Status Receive(const v1::Order& order);

  // Null until all buffers are here.
  std::unique_ptr<Shard> Take();

 private:
  const v1::Order::Start start_;
  const v1::Shard range_;
  const Runtime& runtime_;
  Shard::State state_;
  ChunkAssembler assembler_;
};

}  // namespace accrual

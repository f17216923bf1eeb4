#pragma once

#include <absl/status/status.h>

#include <deque>
#include <future>
#include <mutex>
#include <vector>

#include "common/chunks.h"
#include "kernels/device.h"

namespace accrual {

// Puts each version of the weights together from the shards' parts, while lanes already wait for
// it. All shards send the same versions in the same order, each at its own pace.
class WeightReceiver {
 public:
  WeightReceiver(std::vector<v1::Shard> shards, Device& device);

  // On shard 0's thread, for each message with leases.
  const std::shared_future<Floats>& Expect(int64_t version);
  // On that shard's thread.
  absl::Status Add(int shard, const v1::Chunk& chunk);
  // After the last Add. Those who wait get an empty buffer.
  void Abandon();

 private:
  struct Version {
    Floats buffer;
    std::promise<Floats> promise;
    size_t parts = 0;
  };
  struct Source {
    int64_t next = 0;  // Counts versions from the stream's start.
    ChunkAssembler assembler;
  };

  Version& AtLocked(int64_t index);

  const std::vector<v1::Shard> shards_;
  FloatPool pool_;
  std::vector<Source> sources_;  // By shard; each belongs to its thread.
  // These three belong to shard 0's thread.
  int64_t version_ = -1;
  int64_t expected_ = 0;
  std::shared_future<Floats> future_;

  std::mutex mutex_;  // Guards the rest.
  int64_t completed_ = 0;
  std::deque<Version> pending_;
};

}  // namespace accrual

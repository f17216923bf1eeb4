// Flat buffers as they travel: cut into chunks, and put together again.
#pragma once

#include <absl/status/status.h>

#include "common/floats.h"
#include "proto/buffer.pb.h"

namespace accrual {

// 2 MiB: a whole number of blocks, under gRPC's default limit of 4 MiB, and over the 1 MiB up to
// which its serialiser copies a payload instead of borrowing it.
inline constexpr size_t kChunkElements = size_t{1} << 19;

// Fills `chunk` with the elements from `offset` on, and returns the offset of the next chunk.
// The chunk shares the buffer's memory, which must not change while gRPC holds on to it.
size_t CutChunk(const Floats& buffer, size_t offset, v1::Chunk& chunk);

// Calls `send(chunk)` for each of the buffer's chunks, of which there is at least one.
template <typename Send>
void ForEachChunk(const Floats& buffer, Send send) {
  size_t offset = 0;
  do {
    v1::Chunk chunk;
    offset = CutChunk(buffer, offset, chunk);
    send(std::move(chunk));
  } while (offset < buffer.size());
}

// Copies a buffer's chunks, in order, into place.
class ChunkAssembler {
 public:
  ChunkAssembler() = default;
  explicit ChunkAssembler(Floats buffer) : buffer_(std::move(buffer)) {}

  absl::Status Add(const v1::Chunk& chunk);

  bool started() const { return static_cast<bool>(buffer_); }
  bool complete() const { return added_ && filled_ == buffer_.size(); }
  const Floats& buffer() const { return buffer_; }

 private:
  Floats buffer_;
  size_t filled_ = 0;
  bool added_ = false;  // Even an empty buffer has a chunk.
};

}  // namespace accrual

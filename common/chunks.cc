#include "common/chunks.h"

#include <absl/strings/cord.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <utility>

namespace accrual {

size_t CutChunk(const Floats& buffer, size_t offset, v1::Chunk& chunk) {
  const size_t count = std::min(kChunkElements, buffer.size() - offset);
  const std::string_view bytes = buffer.Slice(offset, offset + count).bytes();
  chunk.set_offset(static_cast<int64_t>(offset));
  chunk.set_data(absl::MakeCordFromExternal(bytes, [keep_alive = buffer] {}));
  return offset + count;
}

absl::Status ChunkAssembler::Add(const v1::Chunk& chunk) {
  const size_t bytes = chunk.data().size();
  if (!started() || std::cmp_not_equal(chunk.offset(), filled_) || bytes % sizeof(float) != 0 ||
      bytes / sizeof(float) > buffer_.size() - filled_) {
    return absl::FailedPreconditionError(absl::StrCat("a chunk of ", bytes, " bytes at element ",
                                                      chunk.offset(), " does not follow element ",
                                                      filled_, " of ", buffer_.size()));
  }
  char* next = reinterpret_cast<char*>(buffer_.data() + filled_);
  for (const std::string_view piece : chunk.data().Chunks()) {
    next = std::ranges::copy(piece, next).out;
  }
  filled_ += bytes / sizeof(float);
  added_ = true;
  return absl::OkStatus();
}

}  // namespace accrual

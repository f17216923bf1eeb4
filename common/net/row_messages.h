// Lists of rows in messages: cut by shard and by size, and put together again.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "common/tensor/buffer_pool.h"
#include "common/tensor/rows.h"
#include "proto/buffer.pb.h"

namespace accrual {

// Consecutive rows of one list, which must outlive it.
struct RowSlice {
  int table = 0;
  std::span<const RowId> ids;
  HostBuffer values;

  // The message shares the values' memory.
  v1::Rows ToMessage(bool with_values) const;
};

// Calls `visit` with the slices of each message that the rows in `buckets` take. Every table is in
// at least one, be it with no rows.
void ForEachRowMessage(const RowSet& rows, Buckets buckets,
                       absl::FunctionRef<void(const std::vector<RowSlice>&)> visit);

absl::Cord CordOf(const HostBuffer& values);
// Removes the bytes from the front of `bytes`, which must have enough.
void TakeFloats(absl::Cord::CharIterator& bytes, std::span<float> out);

// Holds the values of one message. Its buffers move to shared memory once a peer takes loans.
class RowBuffers {
 public:
  HostBuffer Acquire(size_t floats);

 private:
  BufferPool pool_{kMaxRowMessageBytes / sizeof(float)};
};

// Joins the messages of one push.
class RowAssembler {
 public:
  // Bounds the memory that a peer can take.
  static constexpr size_t kMaxBytes = size_t{2} << 30;

  // `lent` is what is left of the message's loan, if it has one.
  absl::Status Add(v1::Rows rows, HostBuffer& lent);
  // Leaves it empty.
  RowSet Take();

 private:
  // Each with its part of a loan.
  std::map<int, std::vector<std::pair<v1::Rows, HostBuffer>>> pieces_;
  size_t bytes_ = 0;
};

}  // namespace accrual

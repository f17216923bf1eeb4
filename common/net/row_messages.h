// Lists of rows in messages: cut by shard and by size, and put together again.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <span>
#include <vector>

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

// Joins the messages of one push.
class RowAssembler {
 public:
  // Bounds the memory that a peer can take.
  static constexpr size_t kMaxBytes = size_t{2} << 30;

  absl::Status Add(v1::Rows rows);
  // Leaves it empty.
  RowSet Take();

 private:
  std::map<int, std::vector<v1::Rows>> pieces_;
  size_t bytes_ = 0;
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <cstdint>

#include "common/base/status.h"
#include "data/part.h"

namespace accrual {

struct ArrayRow {
  const Array* array;
  int64_t index;
};

// One thread's way to the rows of arrays. It keeps those that it fetched last from a bucket.
class RowWindow {
 public:
  // The part must hold an array, and the result is valid until the next call. If rows are asked for
  // `in_order`, a request also brings those that follow.
  absl::StatusOr<ArrayRow> Find(const Part& part, int64_t row, bool in_order) {
    constexpr size_t kAheadBytes = size_t{4} << 20;
    if (const auto* array = std::get_if<Array>(&part.features)) return ArrayRow{array, row};
    if (&part != part_ || row < first_ || row >= first_ + rows_.rows()) {
      ASSIGN_OR_RETURN(rows_,
                       std::get<RemoteArray>(part.features).Fetch(row, in_order ? kAheadBytes : 0));
      part_ = &part;
      first_ = row;
    }
    return ArrayRow{&rows_, row - first_};
  }

 private:
  const Part* part_ = nullptr;
  int64_t first_ = 0;
  Array rows_;
};

}  // namespace accrual

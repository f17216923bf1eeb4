#pragma once

#include "data/array/array.h"

namespace accrual {

// MNIST's format.
bool IsIdx(std::string_view file);
absl::StatusOr<Array> ParseIdx(const Bytes& file);
// For a file's start: the array has the bytes after the header, however few.
absl::StatusOr<Array> ParseIdxHeader(const Bytes& file);

}  // namespace accrual

#pragma once

#include "data/array/array.h"
#include "data/spool.h"

namespace accrual {

// NumPy's format. The array shares the file's bytes, unless they are in Fortran order.
bool IsNpy(std::string_view file);
absl::StatusOr<Array> ParseNpy(const Bytes& file, SpoolBudget& budget);
// For a file's start: the array has the bytes after the header, however few, and in their order.
absl::StatusOr<Array> ParseNpyHeader(const Bytes& file, bool& fortran_order);

}  // namespace accrual

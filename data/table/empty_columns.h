#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "data/reading.h"
#include "data/table/csv_rows.h"
#include "data/table/table_head.h"

namespace accrual {

// A file to predict may or may not have its labels and its ignored columns. So without a header,
// empty cells at the end of its rows may be gaps of a wider file, or delimiters after a narrower
// one. Returns the one of `widths` that the cells show, or an error if they leave the features
// open.
absl::StatusOr<size_t> WidthToPredict(const TableHead& head, CsvRows rows, const Reading& reading,
                                      std::span<const size_t> widths);

}  // namespace accrual

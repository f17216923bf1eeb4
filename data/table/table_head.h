// Finds out how a table was saved, from its first rows.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <span>
#include <string>
#include <vector>

#include "data/reading.h"
#include "data/table/csv_rows.h"

namespace accrual {

inline constexpr std::array<std::string_view, 4> kUsualLabels = {"label", "target", "class", "y"};

struct TableHead {
  char delimiter = ',';
  int64_t first_row = 0;           // Of data, by its number.
  size_t width = 0;                // Any further cells are empty.
  size_t filled_width = 0;         // Of CSV: less the last columns, if they start with gaps only.
  std::vector<std::string> names;  // Empty without a header.

  // As in "column 3 ('age')", for column 2 from 0.
  std::string Describe(size_t column) const;
};

absl::StatusOr<CsvRows> RowsOf(std::string_view text, char delimiter, const Reading& reading);

// `widths` are those that the run expects of a file without a header, if it knows any yet.
absl::StatusOr<TableHead> FindHead(std::string_view text, const Reading& reading,
                                   std::span<const size_t> widths);

}  // namespace accrual

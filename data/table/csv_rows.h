#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <string>
#include <vector>

#include "data/table/csv_plugin.h"

namespace accrual {

struct CsvRow {
  int64_t number = 0;  // From 1, as a spreadsheet shows it.
  // Without quotes and surrounding blanks.
  std::vector<std::string> cells;
  bool quoted = false;  // Whether any cell is.
  bool misquoted = false;

  bool IsBlank() const { return std::ranges::all_of(cells, &std::string::empty); }
};

// Cuts text into rows of cells.
class CsvRows {
 public:
  // Spaces as the delimiter count once where several follow each other, and so may tabs among them.
  static absl::StatusOr<CsvRows> Create(std::string_view text, char delimiter, bool tabs_too);

  // False at the end.
  absl::StatusOr<bool> Next(CsvRow& row);

 private:
  using Split = decltype(&AccrualSplitRow);

  CsvRows(Split split, std::string_view text, char delimiter, bool tabs_too)
      : split_(split), rest_(text), delimiter_(delimiter), tabs_too_(tabs_too) {}

  size_t SplitRow(std::string_view text, CsvRow& row) const;
  absl::Status TakeRow(CsvRow& row);

  Split split_;
  std::string_view rest_;
  char delimiter_;
  bool tabs_too_;
  int64_t rows_ = 0;
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include "data/table/arrow_plugin.h"
#include "data/table/csv_plugin.h"

namespace accrual {

// The functions of the library that holds Arrow.
struct TablePlugin {
  decltype(&AccrualSplitRow) split_row;
  decltype(&AccrualOpenTable) open_table;
};

absl::StatusOr<TablePlugin> LoadTablePlugin();

}  // namespace accrual

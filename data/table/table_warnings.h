#pragma once

#include "data/table/table_pass.h"

namespace accrual {

// Logs what is suspect in a table that has no faults.
void WarnOfTable(const TablePass& pass, size_t file_count);

}  // namespace accrual

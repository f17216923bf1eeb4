// Decides what becomes of a training table's columns, and notes it in the reading's preprocessing.
#pragma once

#include <absl/status/status.h>

#include "data/reading.h"
#include "data/table/table_pass.h"

namespace accrual {

// These two go on after a fault, and return all of them.
absl::Status LearnEncodings(const TablePass& pass, Reading& reading);
absl::Status LeaveOutCountingColumns(const TablePass& pass, Reading& reading);

// Whether the encoded columns fill the model's input.
absl::Status CheckInputCount(const Reading& reading);

}  // namespace accrual

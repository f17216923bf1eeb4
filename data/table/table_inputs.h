// From one value for each column, as a TablePass leaves them, to the model's inputs.
#pragma once

#include <absl/status/statusor.h>

#include "data/part.h"
#include "data/reading.h"
#include "data/table/table_pass.h"

namespace accrual {

// Sets Preprocessing.fill, from the rows that are not held back for validation.
void MeasureFill(const TablePass& pass, Reading& reading);

// Fills the gaps, and spreads the categories out. The part has no labels yet.
absl::StatusOr<Part> ToInputs(const TablePass& pass, Reading& reading);

}  // namespace accrual

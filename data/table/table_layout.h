#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "data/reading.h"
#include "data/table/table_head.h"

namespace accrual {

// Which of a table's columns are what, counted from 0.
struct TableLayout : TableHead {
  // In place of a feature that the model does not see, so that a file need not have it.
  static constexpr size_t kLeftOut = SIZE_MAX;

  std::vector<size_t> features = {};
  std::vector<size_t> labels = {};
  std::vector<size_t> unused_labels = {};  // In a file to predict.
  std::vector<size_t> kept = {};           // Those of data.keep.
  std::vector<size_t> categorical = {};    // Those of data.categorical.

  // By its place among the features.
  bool IsCategorical(size_t feature) const {
    return std::ranges::count(categorical, features[feature]) > 0;
  }
};

// How many columns a file to score or predict may have, if it has no header.
std::vector<size_t> WidthsWithoutHeader(const Reading& reading);

absl::StatusOr<TableLayout> FindLayout(TableHead head, const Reading& reading);

}  // namespace accrual

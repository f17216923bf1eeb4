// How a table's columns become a model's inputs.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "proto/job.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

// How cells say that they have no value.
inline constexpr std::array<std::string_view, 13> kMissingMarks = {
    "", "NA", "?", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL"};

inline bool HasEmbedding(const v1::Job& job) {
  return !job.model().layers().empty() && job.model().layers(0).has_embedding();
}

// Whether the job's graph is known only once its training table has been read.
inline bool FollowsColumns(const v1::Job& job) {
  return !job.model().layers().empty() && (job.model().input().empty() || HasEmbedding(job));
}

// What became of one feature column.
struct ColumnInputs {
  const v1::ColumnEncoding* encoding = nullptr;  // Null for a plain number.
  int64_t first = 0;
  int64_t count = 1;

  bool Is(v1::ColumnEncoding::Kind kind) const {
    return encoding != nullptr && encoding->kind() == kind;
  }
  // Whether its first input is a measurement, and not a 0 or 1 that stands for a category.
  bool is_number() const {
    return encoding == nullptr || Is(v1::ColumnEncoding::NUMBER_AND_INDICATOR);
  }
};

// Points into `preprocessing`. Empty if the data is no table, and for a table without a header in a
// run of an earlier release.
std::vector<ColumnInputs> InputsOfColumns(const v1::Preprocessing& preprocessing);

// Of all columns together.
int64_t InputCount(const v1::Preprocessing& preprocessing);

bool SameEncodings(const v1::Preprocessing& a, const v1::Preprocessing& b);

}  // namespace accrual

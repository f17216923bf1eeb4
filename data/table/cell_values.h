// What a cell means. A value means the same as text and in a type of its own, so that a CSV file
// and its Parquet twin give the same model.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "data/numbers.h"
#include "data/table/cell.h"

namespace accrual {

bool IsMissingMark(std::string_view text);

inline bool IsMissing(const Cell& cell) {
  return cell.type == Cell::Type::kNull ||
         (cell.type == Cell::Type::kText && IsMissingMark(cell.text));
}

// As a program would write it to a CSV file.
std::string TextOf(const Cell& cell);

// Empty unless it is a number, and finite in float32.
inline std::optional<double> NumberOf(const Cell& cell) {
  if (cell.type == Cell::Type::kInteger) return static_cast<double>(cell.integer);
  if (cell.type == Cell::Type::kUnsigned)
    return static_cast<double>(static_cast<uint64_t>(cell.integer));
  if (cell.type == Cell::Type::kText) return ParseCell(cell.text);
  if (cell.type == Cell::Type::kNull || !std::isfinite(static_cast<float>(cell.real)))
    return std::nullopt;
  return cell.real;
}

// Whether it is a number, or was meant as one, as are "$5", "12%", "1,234.5" and "inf".
bool LooksLikeNumber(const Cell& cell);

// Whether it is a whole number in a floating-point type that cannot tell it from its neighbours, or
// was written from one, with an exponent.
bool HasLostDigits(const Cell& cell);

// One spelling for each category: empty if it is missing, "5" for 5.0 and 5e+00, "true" for TRUE,
// a CanonicalTime, and any other text as UTF-8 in NFC.
std::string CategoryOf(const Cell& cell);

// A whole number is its own key, and any other category has the XXH3 of its spelling. Stored tables
// hold these keys, so they must never change.
int64_t KeyOf(const Cell& cell);

}  // namespace accrual

#pragma once

#include <cstdint>
#include <string_view>

namespace accrual {

// One value of a table, as its file holds it. All cells of a CSV file are text.
struct Cell {
  enum class Type : uint8_t { kNull, kText, kInteger, kUnsigned, kFloat32, kFloat64 };

  Type type = Type::kNull;
  int64_t integer = 0;  // The bits of an unsigned one.
  double real = 0;      // Never NaN, which is null.
  std::string_view text = {};
};

}  // namespace accrual

// Text for people to read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace accrual {

// "did you mean 'x'?" if a choice is close to `word`, else the list of choices.
std::string Suggest(std::string_view word, const std::vector<std::string>& choices);

// Users' text with control characters escaped, so that it cannot forge a log line or drive a
// terminal. The result is valid UTF-8, as a message's string must be.
std::string Printable(std::string_view text);

// 1234567 as "1,234,567".
std::string FormatCount(int64_t count);

// "42s", "3m05s" or "2h07m".
std::string FormatDuration(double seconds);

// Rows of cells as left-aligned columns.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace accrual

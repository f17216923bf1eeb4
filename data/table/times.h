// ISO 8601 times, which programs write in many ways, and Arrow by the unit of their column.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace accrual {

// The one spelling of a timestamp or a time of day: with a space for the T, an offset as +01:00,
// and without the zeros that end a fraction, an offset of zero, or midnight. Empty for any other
// text. Stored tables hold its hash, so it must never change.
std::optional<std::string> CanonicalTime(std::string_view text);

// The usual ways to write a date, or a result of CanonicalTime. None for any other text.
std::vector<std::string> SpellingsOfTime(std::string_view canonical);

}  // namespace accrual

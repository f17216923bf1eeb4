#include "data/table/times.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include <algorithm>

namespace accrual {
namespace {

constexpr std::string_view kMidnight = "00:00:00";

struct Time {
  std::string_view date;      // Empty for a time of day.
  std::string clock;          // With seconds.
  std::string_view fraction;  // Its digits, up to the last that is not 0.
  std::string offset;         // Empty for UTC.
};

// Removes and returns the start of `text` if it has this form, in which 0 is any digit.
std::string_view Take(std::string_view& text, std::string_view form) {
  const std::string_view start = text.substr(0, form.size());
  const auto fits = [](char c, char f) { return f == '0' ? absl::ascii_isdigit(c) : c == f; };
  if (!std::ranges::equal(start, form, fits)) return {};
  text.remove_prefix(start.size());
  return start;
}

std::optional<std::string> ParseOffset(std::string_view text) {
  if (text.empty() || text == "Z") return "";
  const std::string_view sign = text.substr(0, 1);
  text.remove_prefix(1);
  const std::string_view hours = Take(text, "00");
  absl::ConsumePrefix(&text, ":");
  const std::string_view minutes = text.empty() ? "00" : Take(text, "00");
  if ((sign != "+" && sign != "-") || hours.empty() || !text.empty()) return std::nullopt;
  return hours == "00" && minutes == "00" ? "" : absl::StrCat(sign, hours, ":", minutes);
}

std::optional<Time> ParseTime(std::string_view text) {
  Time time;
  time.date = Take(text, "0000-00-00");
  if (!time.date.empty()) {
    if (text.empty()) text = " 00:00";
    if (Take(text, " ").empty() && Take(text, "T").empty()) return std::nullopt;
  }
  time.clock = Take(text, "00:00:00");
  if (time.clock.empty()) {
    // Without a date, 12:30 may be a score or a ratio.
    const std::string_view minutes = Take(text, "00:00");
    if (minutes.empty() || time.date.empty()) return std::nullopt;
    time.clock = absl::StrCat(minutes, ":00");
  } else if (absl::ConsumePrefix(&text, ".")) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
    text.remove_prefix(digits.size());
    time.fraction = digits.substr(0, digits.find_last_not_of('0') + 1);
  }
  // After a time of day, -13:00 is more likely the end of a range.
  if (time.date.empty() && !text.empty()) return std::nullopt;
  std::optional<std::string> offset = ParseOffset(text);
  if (!offset) return std::nullopt;
  time.offset = *std::move(offset);
  return time;
}

std::string Spell(const Time& time, std::string_view separator, size_t digits,
                  std::string_view offset) {
  std::string fraction(time.fraction);
  fraction.resize(std::max(digits, fraction.size()), '0');
  return absl::StrCat(time.date, time.date.empty() ? "" : separator, time.clock,
                      fraction.empty() ? "" : ".", fraction, time.date.empty() ? "" : offset);
}

}  // namespace

std::optional<std::string> CanonicalTime(std::string_view text) {
  const std::optional<Time> time = ParseTime(text);
  if (!time) return std::nullopt;
  if (!time->date.empty() && time->clock == kMidnight && time->fraction.empty() &&
      time->offset.empty()) {
    return std::string(time->date);
  }
  return Spell(*time, " ", 0, time->offset);
}

std::vector<std::string> SpellingsOfTime(std::string_view canonical) {
  const std::optional<Time> time = ParseTime(canonical);
  if (!time) return {};
  std::vector<std::string> offsets = {"", "Z", "+00:00", "+0000"};
  if (!time->offset.empty())
    offsets = {time->offset, time->offset.substr(0, 3) + time->offset.substr(4)};
  std::vector<std::string> spellings;
  for (const char* separator : {" ", "T"}) {
    for (const size_t digits : {0, 3, 6, 9}) {
      for (const std::string& offset : offsets)
        spellings.push_back(Spell(*time, separator, digits, offset));
    }
  }
  return spellings;
}

}  // namespace accrual

#include "data/table/cell_values.h"

#include <absl/strings/ascii.h>
#include <absl/strings/charconv.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

#include "common/base/encoding.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "data/table/times.h"

namespace accrual {
namespace {

bool IsReal(const Cell& cell) {
  return cell.type == Cell::Type::kFloat32 || cell.type == Cell::Type::kFloat64;
}

std::string Tidy(std::string_view text) {
  return IsAscii(text) ? std::string(text) : ComparableName(DecodeName(text));
}

// pandas writes 5.0 in a column of integers that has a gap. A code such as 007 is no integer, and
// nor is 1e5, which may be hexadecimal.
std::optional<Cell> ParseInteger(std::string_view text) {
  const size_t point = text.find('.');
  if (point != std::string_view::npos &&
      text.find_first_not_of('0', point + 1) != std::string_view::npos) {
    return std::nullopt;
  }
  text = text.substr(0, point);
  const std::string_view digits = text.substr(text.starts_with('-') ? 1 : 0);
  if (!std::ranges::all_of(digits, absl::ascii_isdigit) || (digits.size() > 1 && digits[0] == '0'))
    return std::nullopt;
  if (int64_t value = 0; absl::SimpleAtoi(text, &value)) return Cell{Cell::Type::kInteger, value};
  if (uint64_t value = 0; absl::SimpleAtoi(text, &value))
    return Cell{Cell::Type::kUnsigned, static_cast<int64_t>(value)};
  return std::nullopt;
}

// As Spark writes 1.2345678E7, R 1e+05, and Arrow a decimal zero: 0E-10. Without a point or a sign
// in the exponent, it may be hexadecimal.
std::optional<Cell> ParseScientific(std::string_view text) {
  const size_t e = text.find_first_not_of("0123456789.,", text.starts_with('-') ? 1 : 0);
  if (e == std::string_view::npos || absl::ascii_tolower(text[e]) != 'e' ||
      text.find_first_of(".,+-", 1) == std::string_view::npos) {
    return std::nullopt;
  }
  const std::string plain = absl::StrReplaceAll(text, {{",", "."}});
  const char* end = std::to_address(plain.end());
  double value = 0;
  const absl::from_chars_result result = absl::from_chars(plain.data(), end, value);
  if (result.ptr != end || result.ec != std::errc()) return std::nullopt;
  return Cell{Cell::Type::kFloat64, 0, value};
}

// A number that is written as text, in the type that it had before. Other fractions stay text,
// since the codes 1.1 and 1.10 differ.
Cell Typed(const Cell& cell) {
  if (cell.type != Cell::Type::kText) return cell;
  const auto parse = [&](std::string_view text) {
    if (const std::optional<Cell> integer = ParseInteger(text)) return *integer;
    return ParseScientific(text).value_or(cell);
  };
  return IsAscii(cell.text) ? parse(cell.text) : parse(PlainNumber(DecodeName(cell.text)));
}

// A result of Typed in a type of integers, if it is a whole number.
std::optional<Cell> AsInteger(const Cell& cell) {
  if (cell.type == Cell::Type::kNull || cell.type == Cell::Type::kText) return std::nullopt;
  if (!IsReal(cell)) return cell;
  if (cell.real != std::floor(cell.real) || std::abs(cell.real) >= 0x1p63) return std::nullopt;
  return Cell{Cell::Type::kInteger, static_cast<int64_t>(cell.real)};
}

std::string NameOf(const Cell& cell) {
  if (IsMissing(cell)) return "";
  if (cell.type != Cell::Type::kText) return TextOf(cell);
  std::string name = Tidy(cell.text);
  if (absl::EqualsIgnoreCase(name, "true") || absl::EqualsIgnoreCase(name, "false"))
    absl::AsciiStrToLower(&name);
  if (std::optional<std::string> time = CanonicalTime(name)) return *std::move(time);
  return name;
}

}  // namespace

bool IsMissingMark(std::string_view text) {
  if (text.empty()) return true;
  if (absl::ascii_isdigit(text.front())) return false;
  // With no-break spaces around it, a mark still has few bytes.
  if (text.size() <= 10 && !IsAscii(text)) return std::ranges::count(kMissingMarks, Tidy(text)) > 0;
  return std::ranges::count(kMissingMarks, text) > 0;
}

std::string TextOf(const Cell& cell) {
  switch (cell.type) {
    case Cell::Type::kInteger:
      return absl::StrCat(cell.integer);
    case Cell::Type::kUnsigned:
      return absl::StrCat(static_cast<uint64_t>(cell.integer));
    case Cell::Type::kFloat32:
      return fmt::format("{}", static_cast<float>(cell.real));
    case Cell::Type::kFloat64:
      return fmt::format("{}", cell.real);
    default:
      return std::string(cell.text);
  }
}

bool LooksLikeNumber(const Cell& cell) {
  if (cell.type != Cell::Type::kText) return cell.type != Cell::Type::kNull;
  const std::string_view text = cell.text;
  const auto is = [&](const char* word) { return absl::EqualsIgnoreCase(text, word); };
  if (std::ranges::none_of(text, absl::ascii_isdigit))
    return std::ranges::any_of(std::array{"true", "false", "inf", "-inf", "infinity"}, is);
  if (NumberOf(cell)) return true;
  if (std::ranges::any_of(text, absl::ascii_isalpha)) return false;
  std::string bare = absl::StrReplaceAll(PlainNumber(DecodeName(text)),
                                         {{"€", ""}, {"£", ""}, {"¥", ""}, {"₹", ""}, {"’", ""}});
  // Several points alone are more likely a version, a date or an address.
  const bool has_comma = absl::StrContains(bare, ',');
  std::erase_if(
      bare, [&](char c) { return absl::StrContains("$%()<>~', ", c) || (has_comma && c == '.'); });
  if (bare.ends_with('-')) bare.pop_back();
  return ParseNumber(bare).has_value();
}

bool HasLostDigits(const Cell& cell) {
  // Most ids are spared a second parse.
  const auto is_e = [](char c) { return c == 'e' || c == 'E'; };
  if (cell.type == Cell::Type::kText && std::ranges::none_of(cell.text, is_e)) return false;
  const Cell typed = Typed(cell);
  return IsReal(typed) &&
         std::abs(typed.real) >= (typed.type == Cell::Type::kFloat32 ? 0x1p24 : 0x1p53);
}

std::string CategoryOf(const Cell& cell) {
  const Cell typed = Typed(cell);
  return NameOf(AsInteger(typed).value_or(typed));
}

int64_t KeyOf(const Cell& cell) {
  const Cell typed = Typed(cell);
  if (const std::optional<Cell> integer = AsInteger(typed)) return integer->integer;
  const std::string name = NameOf(typed);
  return static_cast<int64_t>(XXH3_64bits(name.data(), name.size()));
}

}  // namespace accrual

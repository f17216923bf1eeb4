#include "data/table/counting_column.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "common/base/random.h"

namespace accrual {
namespace {

// A shorter count may be chance.
constexpr int64_t kLeastSteps = 9;
constexpr size_t kMostIdsKept = size_t{1} << 17;

// As "Id", "user_id" or "PassengerID", but not "acid".
bool IsId(std::string_view name) {
  if (!absl::AsciiStrToLower(name).ends_with("id")) return false;
  if (name.size() == 2) return true;
  const char before = name[name.size() - 3];
  return (absl::ascii_isascii(before) && !absl::ascii_isalpha(before)) ||
         (absl::ascii_islower(before) && name[name.size() - 2] == 'I');
}

bool IsIndex(std::string_view name) {
  std::string letters = absl::AsciiStrToLower(name);
  std::erase_if(letters, [](char c) { return !absl::ascii_isalpha(c); });
  constexpr std::array<std::string_view, 14> kNames = {
      "idx",      "index", "no",        "nr",  "row",    "rowid",    "rownames",
      "rowindex", "rowno", "rownumber", "sno", "serial", "serialno", "unnamed"};
  return name == "#" || std::ranges::count(kNames, letters) > 0;
}

}  // namespace

CountingColumn::CountingColumn(std::string_view name)
    : names_things_(IsId(name)),
      has_id_name_(names_things_ || IsIndex(name)),
      all_different_(has_id_name_) {}

void CountingColumn::Note(double value, bool starts_file) {
  if (!possible_) return;
  possible_ = value == std::floor(value) && std::abs(value) < 0x1p62;
  if (!possible_) return;
  const auto number = static_cast<int64_t>(value);
  if (!starts_file) {
    possible_ = number != last_;
    in_order_ = in_order_ && number == last_ + 1;
    ++steps_;
  }
  ++rows_;
  last_ = number;
  least_ = std::min(least_, number);
  most_ = std::max(most_, number);
  hashes_ += RandomBits(0, number);
  if (all_different_ && seen_.size() < kMostIdsKept) all_different_ = seen_.insert(number).second;
}

bool CountingColumn::Counts() const {
  if (!possible_ || steps_ < kLeastSteps) return false;
  if (in_order_ || all_different_) return true;
  if (most_ - least_ != rows_ - 1) return false;
  uint64_t hashes = 0;
  for (int64_t number = least_; number <= most_; ++number) hashes += RandomBits(0, number);
  return hashes == hashes_;
}

}  // namespace accrual

#include "data/table/csv_rows.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>

#include "common/base/status.h"
#include "data/table/plugin.h"

namespace accrual {
namespace {

constexpr size_t kMaxRowBytes = size_t{16} << 20;

std::string_view Unwrap(std::string_view cell, bool quoted) {
  cell = absl::StripAsciiWhitespace(cell);
  // The parser does not see a quote that follows a blank.
  if (!quoted && cell.size() >= 2 && cell.front() == '"' && cell.back() == '"') {
    cell = absl::StripAsciiWhitespace(cell.substr(1, cell.size() - 2));
  }
  return cell;
}

struct RowInProgress {
  CsvRow& row;
  std::string_view raw;  // From the next cell on.
  bool skips_empty;

  void Add(std::string_view cell, bool quoted) {
    const size_t bytes = cell.size() + (quoted ? 2 + std::ranges::count(cell, '"') : 0);
    // The parser joins what follows a closing quote, which lets a stray quote swallow whole rows.
    if (quoted && !absl::StripTrailingAsciiWhitespace(raw.substr(0, bytes)).ends_with('"')) {
      row.misquoted = true;
    }
    row.quoted = row.quoted || quoted;
    raw.remove_prefix(std::min(raw.size(), bytes + 1));
    if (quoted || !cell.empty() || !skips_empty) row.cells.emplace_back(Unwrap(cell, quoted));
  }
};

}  // namespace

absl::StatusOr<CsvRows> CsvRows::Create(std::string_view text, char delimiter, bool tabs_too) {
  ASSIGN_OR_RETURN(const TablePlugin plugin, LoadTablePlugin());
  return CsvRows(plugin.split_row, text, delimiter, tabs_too);
}

absl::StatusOr<bool> CsvRows::Next(CsvRow& row) {
  if (rest_.empty()) return false;
  row.number = ++rows_;
  RETURN_IF_ERROR(TakeRow(row));
  return true;
}

size_t CsvRows::SplitRow(std::string_view text, CsvRow& row) const {
  row.cells.clear();
  row.quoted = row.misquoted = false;
  std::string spaced;
  if (delimiter_ == ' ' && tabs_too_ && absl::StrContains(text, '\t')) {
    spaced = text;
    std::ranges::replace(spaced, '\t', ' ');
    text = spaced;
  }
  RowInProgress progress{row, text, delimiter_ == ' '};
  const auto on_cell = [](void* context, const char* cell, size_t size, bool quoted) {
    static_cast<RowInProgress*>(context)->Add({cell, size}, quoted);
  };
  return split_(text.data(), text.size(), delimiter_, on_cell, &progress);
}

// The parser's cost follows the text that it is offered, so it gets one line, and more if needed.
absl::Status CsvRows::TakeRow(CsvRow& row) {
  const std::string_view most = rest_.substr(0, kMaxRowBytes);
  for (size_t end = 0;; end = std::min(2 * end, most.size())) {
    end = std::ranges::find_if(most.substr(end), [](char c) { return c == '\n' || c == '\r'; }) -
          most.begin();
    end = std::min(most.size(), end + 1);
    if (rest_.substr(end - 1).starts_with("\r\n")) ++end;
    size_t used = SplitRow(rest_.substr(0, end), row);
    if (used == 0 && end == rest_.size() && SplitRow(absl::StrCat(rest_, "\n"), row) > 0)
      used = end;
    rest_.remove_prefix(used);
    if (used > 0) return absl::OkStatus();
    if (end < most.size()) continue;
    return BadInput("row ", row.number, ": has a quote that is never closed",
                    end < rest_.size() ? ", or is longer than 16 MiB" : "",
                    "; close it, and write a quote within a cell as two");
  }
}

}  // namespace accrual

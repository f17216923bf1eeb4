#include "data/table/table_head.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "data/numbers.h"
#include "data/table/cell_values.h"

namespace accrual {
namespace {

constexpr size_t kSampleRows = 128;
constexpr size_t kSampleCells = size_t{1} << 20;

struct Sample {
  char delimiter = ',';
  std::vector<CsvRow> rows = {};
  int agreement = 0;  // How many rows have the most common number of cells.
  size_t width = 1;   // That number, less the cells at the end that all of them leave empty.
  absl::Status end = {};
};

absl::StatusOr<Sample> TakeSample(std::string_view text, char delimiter, const Reading& reading) {
  ASSIGN_OR_RETURN(CsvRows rows, RowsOf(text, delimiter, reading));
  Sample sample{delimiter};
  std::map<size_t, int> widths;
  for (size_t cells = 0; sample.rows.size() < kSampleRows && cells < kSampleCells;) {
    CsvRow row;
    const absl::StatusOr<bool> more = rows.Next(row);
    sample.end = more.status();
    if (!more.value_or(false)) break;
    if (row.IsBlank()) continue;
    if (row.number == 1 && absl::StartsWithIgnoreCase(text, "sep=")) continue;  // Excel's hint.
    cells += row.cells.size();
    if (row.cells.size() > 1 && !row.misquoted) ++widths[row.cells.size()];
    sample.rows.push_back(std::move(row));
  }
  size_t usual = 1;
  for (const auto& [width, count] : widths) {
    if (count >= sample.agreement) std::tie(usual, sample.agreement) = std::pair(width, count);
  }
  for (const CsvRow& row : sample.rows) {
    if (row.cells.size() != usual) continue;
    for (size_t i = sample.width; i < usual; ++i) {
      if (!row.cells[i].empty()) sample.width = i + 1;
    }
  }
  return sample;
}

bool IsNumber(const std::string& cell) { return ParseCell(cell).has_value(); }

// How many cells a row needs, at least. If the model is still to follow from the table, only tabs
// that disagree, or several numbers between two of them, show that spaces part cells too.
size_t CellsNeeded(const Sample& tabs, const Sample& spaces, const Reading& reading) {
  if (reading.knows_model())
    return reading.column_count() + (reading.labelled() ? reading.target_count() : 0);
  const auto has_numbers = [](const std::string& cell) {
    const std::vector<std::string> words = absl::StrSplit(cell, ' ', absl::SkipEmpty());
    return words.size() > 1 && std::ranges::all_of(words, IsNumber);
  };
  const auto is_mixed = [&](const CsvRow& row) {
    return std::ranges::any_of(row.cells, has_numbers);
  };
  const bool mixed = spaces.agreement > tabs.agreement || std::ranges::any_of(tabs.rows, is_mixed);
  return mixed ? spaces.width : 0;
}

// Whether the tabs only align the columns: they leave gaps, or too few cells for the model in a row
// of numbers, where tabs and spaces together do not.
bool MixesBlanks(const Sample& tabs, const Sample& spaces, const Reading& reading) {
  const size_t needed = CellsNeeded(tabs, spaces, reading);
  if (spaces.agreement < tabs.agreement || spaces.width < needed) return false;
  // As where short cells are followed by two tabs.
  const auto has_gap = [](const CsvRow& row) {
    return std::ranges::adjacent_find(row.cells, [](const auto& cell, const auto& next) {
             return cell.empty() && !next.empty();
           }) != row.cells.end();
  };
  if (std::cmp_equal(spaces.agreement, spaces.rows.size()) && reading.data().ignore().empty() &&
      std::ranges::any_of(tabs.rows, has_gap)) {
    return true;
  }
  const auto has_enough = [&](const CsvRow& row) {
    return row.cells.size() - std::ranges::count(row.cells, "") >= needed;
  };
  // What stands above a header is a title, such as "Page 1".
  const auto header = std::ranges::find_if(tabs.rows, [&](const CsvRow& row) {
    return has_enough(row) && std::ranges::none_of(row.cells, IsNumber);
  });
  return std::ranges::any_of(spaces.rows, [&](const CsvRow& row) {
    const auto same = std::ranges::find(header != tabs.rows.end() ? header : tabs.rows.begin(),
                                        tabs.rows.end(), row.number, &CsvRow::number);
    const size_t numbers = std::ranges::count_if(row.cells, IsNumber);
    return same != tabs.rows.end() && row.cells.size() == spaces.width &&
           2 * numbers >= spaces.width && !has_enough(*same);
  });
}

// The delimiter under which most rows agree. Those that are rarer within cells win a tie.
absl::StatusOr<Sample> BestSample(std::string_view text, const Reading& reading) {
  const v1::Data& data = reading.data();
  if (data.has_delimiter())
    return TakeSample(text, std::string_view(",;\t| ")[data.delimiter() - 1], reading);
  ASSIGN_OR_RETURN(Sample best, TakeSample(text, '\t', reading));
  for (const char delimiter : {';', '|', ',', ' '}) {
    ASSIGN_OR_RETURN(Sample sample, TakeSample(text, delimiter, reading));
    if (delimiter == ' ') {
      const bool tabs = best.delimiter == '\t';
      if (tabs && MixesBlanks(best, sample, reading)) return sample;
      // Titles and cells have spaces too, and rows with tabs agree under both.
      if (sample.agreement - (tabs ? best.agreement : 0) < 3 * best.agreement / 2) break;
    }
    // A single column, whose name has a space or whose numbers have commas.
    if (!reading.labelled() && reading.column_count() == 1 && !sample.rows.empty() &&
        (sample.rows.front().cells.size() == 1 || sample.rows.back().cells.size() == 1)) {
      continue;
    }
    if (sample.agreement > best.agreement) best = std::move(sample);
  }
  return best;
}

bool IsFull(const CsvRow& row, size_t width) {
  const size_t filled = row.cells.size() - std::ranges::count(row.cells, "");
  return filled > width / 2 || filled > 1 + width / 4;
}

class HeadFinder {
 public:
  HeadFinder(Sample sample, const Reading& reading)
      : sample_(std::move(sample)), reading_(reading), data_(reading.data()) {}

  absl::StatusOr<TableHead> Find(std::span<const size_t> widths) {
    head_.delimiter = sample_.delimiter;
    const CsvRow* named = data_.has_header() && !data_.header() ? nullptr : FindNamedHeader();
    const CsvRow& top = named != nullptr ? *named : FindTop();
    FindWidth(top);
    bool header = named != nullptr || data_.header();
    if (!header && !data_.has_header()) {
      ASSIGN_OR_RETURN(header, IsHeader(top));
    }
    if (header && !data_.has_header() && LooksLikeTextBelow(top)) {
      return BadInput("row ", top.number, ": may be a header, or data like the rows below; set ",
                      "data.header to true or false");
    }
    head_.first_row = top.number + (header ? 1 : 0);
    if (!header) {
      KeepEmptyColumns(top, widths);
      return head_;
    }
    for (const std::string& cell : top.cells | std::views::take(head_.width)) {
      head_.names.push_back(DecodeName(cell));
    }
    if (!top.misquoted) return head_;
    return BadInput("row ", top.number, ": has text after a closing quote; mend the header");
  }

 private:
  // The first row with the name of a label or of a known column, unless data comes before it.
  const CsvRow* FindNamedHeader() const {
    std::vector<std::string_view> given(data_.label().begin(), data_.label().end());
    const auto& known = reading_.preprocessing.columns();
    if (!known.empty()) given.emplace_back(known[0]);
    for (const CsvRow& row : sample_.rows) {
      if (!IsFull(row, sample_.width)) continue;
      if (HasName(row, given)) return &row;
      if (HoldsData(row)) break;  // There, "y" would be a label and not a name.
      if (data_.label().empty() && HasName(row, kUsualLabels)) return &row;
    }
    return nullptr;
  }

  static bool HasName(const CsvRow& row, std::span<const std::string_view> names) {
    return std::ranges::any_of(row.cells, [&](const std::string& cell) {
      const auto same = [name = DecodeName(cell)](std::string_view other) {
        return absl::EqualsIgnoreCase(name, other);
      };
      return !IsNumber(cell) && std::ranges::any_of(names, same);
    });
  }

  // Whether the row is mostly numbers, and does not count the columns as pandas' header does.
  bool HoldsData(const CsvRow& row) const {
    const size_t numbers = std::ranges::count_if(row.cells, IsNumber);
    return row.cells.size() >= sample_.width && 2 * numbers >= sample_.width && !CountsColumns(row);
  }

  static bool CountsColumns(const CsvRow& row) {
    int next = 0;
    for (const std::string& cell : row.cells | std::views::filter(IsNumber)) {
      if (cell != absl::StrCat(next)) return false;
      ++next;
    }
    return next >= 2;
  }

  // The first row that is not part of a title.
  const CsvRow& FindTop() const {
    const auto top = std::ranges::find_if(sample_.rows, [&](const CsvRow& row) {
      const bool wide = row.cells.size() >= sample_.width;
      const auto numbers = std::ranges::count_if(row.cells, IsNumber);
      if (wide && (IsFull(row, sample_.width) || !row.cells[sample_.width - 1].empty()))
        return true;
      return numbers > 1 ||
             (numbers == 1 && (wide || IsNumber(row.cells[0])) && !HasHeaderBelow(row));
    });
    return top != sample_.rows.end() ? *top : sample_.rows.front();
  }

  bool HasHeaderBelow(const CsvRow& row) const {
    return &row != &sample_.rows.back() && std::ranges::none_of((&row + 1)->cells, IsNumber);
  }

  // Some programs end every row with a delimiter.
  void FindWidth(const CsvRow& top) {
    const auto is_used = [&](const CsvRow& row) {
      return row.number >= top.number && row.cells.size() >= head_.width &&
             !row.cells[head_.width - 1].empty();
    };
    head_.width = top.cells.size();
    while (head_.width > 1 && std::ranges::none_of(sample_.rows, is_used)) --head_.width;
    head_.filled_width = head_.width;
  }

  // Without a header, only the expected width tells a last column of gaps from such a delimiter.
  // The old rules know no gaps.
  void KeepEmptyColumns(const CsvRow& top, std::span<const size_t> widths) {
    if (reading_.old_rules()) return;
    for (const size_t width : widths) {
      if (width <= top.cells.size()) head_.width = std::max(head_.width, width);
    }
  }

  // A number, or what stands for a missing one.
  bool IsValue(const std::string& cell) const {
    if (IsNumber(cell) || absl::EqualsIgnoreCase(cell, "inf")) return true;
    // Training rows have no gaps under the old rules, so there such a mark is a name.
    return !cell.empty() && IsMissingMark(cell) && !(reading_.old_rules() && reading_.learns());
  }

  // In a table of nothing but text, no number tells a header from data. But names do not come
  // again.
  bool LooksLikeTextBelow(const CsvRow& top) const {
    std::set<size_t> again;
    for (const CsvRow& row : sample_.rows) {
      if (row.number <= top.number || row.cells == top.cells) continue;
      for (size_t i = 0; i < std::min({head_.width, row.cells.size(), top.cells.size()}); ++i) {
        if (IsNumber(row.cells[i])) return false;
        if (row.cells[i] == top.cells[i] && !top.cells[i].empty()) again.insert(i);
      }
    }
    return 2 * again.size() >= head_.width;
  }

  absl::StatusOr<bool> IsHeader(const CsvRow& top) const {
    const auto is_value = [this](const std::string& cell) { return IsValue(cell); };
    if (!CountsColumns(top))
      return std::ranges::none_of(top.cells, is_value) && IsFull(top, head_.width);
    return BadInput("row ", top.number, ": may be data, or a header that numbers the columns; set ",
                    "data.header to true or false");
  }

  const Sample sample_;
  const Reading& reading_;
  const v1::Data& data_;
  TableHead head_;
};

}  // namespace

std::string TableHead::Describe(size_t column) const {
  if (column >= names.size() || names[column].empty()) return absl::StrCat("column ", column + 1);
  return absl::StrCat("column ", column + 1, " (", Quoted(names[column]), ")");
}

absl::StatusOr<CsvRows> RowsOf(std::string_view text, char delimiter, const Reading& reading) {
  // Under the old rules, an ignored cell may hold a tab, and the columns are numbered that way.
  return CsvRows::Create(text, delimiter, !reading.old_rules() || reading.data().ignore().empty());
}

absl::StatusOr<TableHead> FindHead(std::string_view text, const Reading& reading,
                                   std::span<const size_t> widths) {
  ASSIGN_OR_RETURN(Sample sample, BestSample(text, reading));
  if (!sample.rows.empty()) return HeadFinder(std::move(sample), reading).Find(widths);
  RETURN_IF_ERROR(sample.end);
  return BadInput("has no rows; save it again");
}

}  // namespace accrual

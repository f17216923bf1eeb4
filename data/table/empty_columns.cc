#include "data/table/empty_columns.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/table/cell_values.h"
#include "data/table/table_layout.h"

namespace accrual {
namespace {

// One way to read the file, and what its rows say against that.
struct Candidate {
  TableLayout layout;
  bool readable = true;
  int64_t strange_labels = 0;
  std::string first_strange = {};
  bool strange_differ = false;

  // `predict` takes any label, such as one placeholder in every row, or a few new classes.
  bool LabelsLookLikeFeature(int64_t rows) const {
    return strange_differ && 2 * strange_labels > rows;
  }
};

std::string Spelling(std::string_view label) {
  if (const std::optional<double> number = ParseCell(label)) return absl::StrCat(*number);
  return absl::AsciiStrToLower(CategoryOf({.type = Cell::Type::kText, .text = label}));
}

class RowJudge {
 public:
  explicit RowJudge(const Reading& reading)
      : inputs_(InputsOfColumns(reading.preprocessing)), class_count_(reading.classes()) {
    inputs_.resize(reading.column_count());
    for (const std::string& name : reading.preprocessing.classes()) classes_.insert(Spelling(name));
  }

  void Note(const CsvRow& row, Candidate& candidate) const {
    const TableLayout& layout = candidate.layout;
    if (!candidate.readable || row.cells.size() < layout.width) return;
    candidate.readable =
        std::ranges::all_of(row.cells | std::views::drop(layout.width), &std::string::empty);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const std::string& cell = row.cells[layout.features[i]];
      if (inputs_[i].is_number() && !ParseCell(cell) && !IsMissingMark(cell))
        candidate.readable = false;
    }
    if (class_count_ == 0 || layout.unused_labels.empty()) return;
    const std::string& label = row.cells[layout.unused_labels.front()];
    if (IsMissingMark(label) || IsClass(label)) return;
    if (candidate.strange_labels++ == 0) candidate.first_strange = label;
    candidate.strange_differ |= label != candidate.first_strange;
  }

 private:
  bool IsClass(const std::string& label) const {
    if (!classes_.empty()) return classes_.contains(Spelling(label));
    const double number = ParseCell(label).value_or(-1);
    return number >= 0 && number < static_cast<double>(class_count_) &&
           number == std::floor(number);
  }

  std::vector<ColumnInputs> inputs_;
  const int64_t class_count_;
  absl::flat_hash_set<std::string> classes_;
};

// The widest comes last.
std::vector<Candidate> Candidates(TableHead head, const Reading& reading,
                                  std::span<const size_t> widths) {
  std::vector<Candidate> candidates;
  const size_t widest = head.width;
  for (const size_t width : std::set(widths.begin(), widths.end())) {
    if (width < head.filled_width || width > widest) continue;
    head.width = width;
    absl::StatusOr<TableLayout> layout = FindLayout(head, reading);
    if (layout.ok() && std::ssize(layout->features) == reading.column_count())
      candidates.push_back({*std::move(layout)});
  }
  return candidates;
}

bool Agree(const std::vector<Candidate>& candidates) {
  return std::ranges::all_of(candidates, [&](const Candidate& candidate) {
    return candidate.layout.features == candidates.back().layout.features;
  });
}

}  // namespace

absl::StatusOr<size_t> WidthToPredict(const TableHead& head, CsvRows rows, const Reading& reading,
                                      std::span<const size_t> widths) {
  if (head.filled_width == head.width) return head.width;
  std::vector<Candidate> candidates = Candidates(head, reading, widths);
  if (Agree(candidates)) return head.width;

  const RowJudge judge(reading);
  int64_t count = 0;
  for (CsvRow row;;) {
    ASSIGN_OR_RETURN(const bool more, rows.Next(row));
    if (!more) break;
    if (row.number < head.first_row || row.IsBlank()) continue;
    ++count;
    for (Candidate& candidate : candidates) judge.Note(row, candidate);
  }
  std::erase_if(candidates, [](const Candidate& candidate) { return !candidate.readable; });
  if (candidates.empty()) return head.width;  // The reader names the faults.
  if (!Agree(candidates) && candidates.back().LabelsLookLikeFeature(count)) candidates.pop_back();
  if (Agree(candidates)) return candidates.back().layout.width;

  const TableLayout& wide = candidates.back().layout;
  return BadInput("has no header, and every row ends with a delimiter, so it may have ",
                  candidates.front().layout.width, " columns, or ", wide.width, " with ",
                  wide.unused_labels.empty() ? "those of data.ignore" : "the label",
                  " and gaps in the last; remove the delimiter from the rows' ends, or write NA ",
                  "in the last column");
}

}  // namespace accrual

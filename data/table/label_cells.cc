#include "data/table/label_cells.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "data/labels.h"
#include "data/table/cell_values.h"
#include "data/table/times.h"

namespace accrual {
namespace {

struct RecordHead {
  uint32_t row;
  uint32_t size;
};

std::pair<int64_t, std::string_view> TakeRecord(std::string_view& records) {
  RecordHead head{};
  records.copy(reinterpret_cast<char*>(&head), sizeof(head));
  const std::string_view text = records.substr(sizeof(head), head.size);
  records.remove_prefix(sizeof(head) + head.size);
  return {head.row, text};
}

// As a LabelCollector takes it.
struct Label {
  std::string text;
  std::optional<double> number = {};
};

Label LabelOf(std::string_view cell, const Reading& reading) {
  // Under the old rules, a class with a typeset minus is a name, and sorted as one.
  const bool is_name = reading.old_rules() && reading.classes() > 0 && !IsAscii(cell) &&
                       (reading.learns() ||
                        std::ranges::count(reading.preprocessing.classes(), DecodeName(cell)) > 0);
  const std::optional<double> value = is_name ? std::nullopt : ParseCell(cell);
  // As classes, true and false keep their names, however a program spells them.
  if (value && absl::ascii_isalpha(cell.front()) && reading.classes() > 0) {
    return {absl::AsciiStrToLower(cell)};
  }
  if (!value && !reading.old_rules()) {
    // data.classes may spell a time in its own way.
    std::optional<std::string> time = CanonicalTime(cell);
    if (time && std::ranges::count(reading.preprocessing.classes(), cell) == 0)
      return {*std::move(time)};
  }
  return {std::string(cell), value};
}

}  // namespace

void LabelCells::Read(const BlockColumn& column, std::span<uint8_t> wanted) {
  std::vector<std::string>& texts = block_.emplace_back(column.cells.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    const Cell& cell = column.cells[i];
    if (IsMissing(cell) && (cell.text.empty() || !names_.contains(cell.text))) {
      wanted[i] = 0;
      if (!cell.text.empty()) marks_.emplace(cell.text);
      continue;
    }
    texts[i] = TextOf(cell);
    if (cell.type != Cell::Type::kText || !fault_.ok() || !NumberOf(cell)) continue;
    fault_ = column.marks.Note(cell.text, column.rows[i]);
    if (!fault_.ok()) fault_ = Annotate(fault_, column.Place(i));
  }
}

void LabelCells::EndBlock(std::span<const int64_t> rows, std::span<const uint8_t> wanted) {
  std::string records;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (wanted[i] == 0) continue;
    ++rows_in_file_;
    for (const std::vector<std::string>& texts : block_) {
      const RecordHead head{static_cast<uint32_t>(rows[i]), static_cast<uint32_t>(texts[i].size())};
      records.append(reinterpret_cast<const char*>(&head), sizeof(head)).append(texts[i]);
    }
  }
  spool_.Append(records);
  block_.clear();
}

void LabelCells::EndFile(std::string file, std::vector<std::string> places) {
  files_.push_back({std::move(file), std::move(places), std::exchange(rows_in_file_, 0)});
}

absl::Status LabelCells::Close() {
  ASSIGN_OR_RETURN(records_, std::move(spool_).Finish());
  return absl::OkStatus();
}

std::set<std::string, std::less<>> LabelCells::MarksThatAreClasses(Reading& reading) const {
  const int64_t classes = reading.classes();
  if (marks_.empty() || !reading.learns() || !reading.data().classes().empty()) return {};
  const LabelCollector collector(reading);
  std::set<std::string, std::less<>> labels = marks_;
  for (std::string_view rest = records_.view; !rest.empty() && std::ssize(labels) <= classes;) {
    const Label label = LabelOf(TakeRecord(rest).second, reading);
    labels.insert(collector.ClassName(label.text, label.number));
  }
  if (std::ssize(labels) != classes) return {};
  return marks_;
}

absl::StatusOr<Array> LabelCells::ToTargets(Reading& reading) const {
  RETURN_IF_ERROR(fault_);
  LabelCollector labels(reading);
  std::string_view rest = records_.view;
  for (const File& file : files_) {
    if (std::ssize(file.places) != reading.target_count()) {
      return BadInput(file.name, ": has ", file.places.size(),
                      " label column(s), but this model and loss need ", reading.target_count(),
                      "; change data.label, or the last layer");
    }
    for (int64_t i = 0; i < file.rows; ++i) {
      for (const std::string& place : file.places) {
        const auto [row, text] = TakeRecord(rest);
        const Label label = LabelOf(text, reading);
        if (const absl::Status status = labels.Add(label.text, label.number); !status.ok())
          return Annotate(status, absl::StrCat(file.name, ": row ", row, ", ", place));
      }
    }
  }
  return Annotate(std::move(labels).Finish(), files_.front().name);
}

}  // namespace accrual

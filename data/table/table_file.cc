#include "data/table/table_file.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <ranges>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "data/faults.h"
#include "data/table/empty_columns.h"
#include "data/table/plugin.h"

namespace accrual {
namespace {

// So that a block stays in the processor's cache.
size_t BlockRows(size_t columns) {
  return std::clamp<size_t>((size_t{1} << 17) / std::max<size_t>(columns, 1), 1, 4096);
}

absl::Status CheckShape(const CsvRow& row, size_t width) {
  if (row.misquoted) {
    return BadInput("row ", row.number,
                    ": has a quote that is not closed, or text after a closing ",
                    "quote; write a quote within a cell as two");
  }
  if (row.cells.size() >= width &&
      std::ranges::all_of(row.cells | std::views::drop(width), &std::string::empty)) {
    return absl::OkStatus();
  }
  return BadInput("row ", row.number, ": has ", row.cells.size(), " cell(s), and the first row ",
                  width, "; mend or remove it, quote cells that hold the delimiter, or set ",
                  "data.delimiter");
}

class CsvFile : public TableFile {
 public:
  CsvFile(TableHead head, const CsvRows& rows, const Reading& reading)
      : head_(std::move(head)),
        rows_(rows),
        predicts_(!reading.labelled()),
        fills_gaps_(!reading.old_rules() && !reading.preprocessing.fill().empty()) {}

  const TableHead& head() const override { return head_; }

  absl::Status Start(std::span<const size_t>) override {
    block_.resize(BlockRows(head_.width));
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<const int64_t>> Next() override {
    numbers_.clear();
    while (numbers_.size() < block_.size() && end_.ok()) {
      CsvRow& row = block_[numbers_.size()];
      const absl::StatusOr<bool> more = NextRow(row);
      end_ = more.status();
      if (!more.value_or(false)) break;
      any_ = true;
      const absl::Status shape = CheckShape(row, head_.width);
      if (shape.ok()) numbers_.push_back(row.number);
      if (!shape.ok()) ++misshapen_;
      first_fault_.Update(shape);
    }
    if (!any_ && end_.ok()) return BadInput("has no rows below its header; save it again");
    return numbers_;
  }

  absl::StatusOr<std::span<const Cell>> Read(size_t column) override {
    cells_.resize(numbers_.size());
    for (size_t i = 0; i < cells_.size(); ++i) {
      cells_[i] = {.type = Cell::Type::kText, .text = block_[i].cells[column]};
    }
    return cells_;
  }

  absl::Status faults() const override {
    absl::Status all = WithCount(first_fault_, misshapen_, "row");
    AddFault(end_, all);
    return all;
  }

  std::string Warning() const override {
    if (skipped_ == 0) return "";
    return absl::StrCat(FormatCount(skipped_), " blank row(s) get no prediction, such as row ",
                        first_skipped_, fills_gaps_ ? "; write NA in any that should" : "");
  }

 private:
  // Predictions are matched to rows by their order, so a row of gaps needs one too. But
  // spreadsheets pad a file's end with such rows, so they wait until a filled row follows.
  absl::StatusOr<bool> NextRow(CsvRow& row) {
    if (!has_filled_) {
      ASSIGN_OR_RETURN(has_filled_, FindFilledRow());
      if (!has_filled_) return false;
    }
    if (gap_rows_.empty()) {
      std::swap(row, filled_);
      has_filled_ = false;
    } else {
      row = {gap_rows_.front(), std::vector<std::string>(head_.width)};
      gap_rows_.pop_front();
    }
    return true;
  }

  absl::StatusOr<bool> FindFilledRow() {
    while (true) {
      ASSIGN_OR_RETURN(const bool more, rows_.Next(filled_));
      if (!more) break;
      if (filled_.IsBlank()) {
        if (predicts_) NoteBlank(filled_);
      } else if (filled_.number >= head_.first_row) {
        return true;
      } else {
        gap_rows_.clear();  // They belong to the title.
        skipped_ = 0;
      }
    }
    for (const int64_t number : gap_rows_) NoteSkipped(number);
    gap_rows_.clear();
    return false;
  }

  void NoteBlank(const CsvRow& row) {
    if (row.cells.size() < head_.width) return;
    // In a single column, an empty line may be a gap or mere spacing.
    if (fills_gaps_ && (row.cells.size() > 1 || row.quoted)) {
      gap_rows_.push_back(row.number);
    } else {
      NoteSkipped(row.number);
    }
  }

  void NoteSkipped(int64_t number) {
    if (skipped_ == 0) first_skipped_ = number;
    ++skipped_;
  }

  const TableHead head_;
  CsvRows rows_;
  const bool predicts_;
  const bool fills_gaps_;
  // What has been read ahead: rows of gaps, by their numbers, and the row after them.
  std::deque<int64_t> gap_rows_;
  CsvRow filled_;
  bool has_filled_ = false;
  int64_t skipped_ = 0;
  int64_t first_skipped_ = 0;
  std::vector<CsvRow> block_;
  std::vector<int64_t> numbers_;
  std::vector<Cell> cells_;
  bool any_ = false;
  int64_t misshapen_ = 0;
  absl::Status first_fault_;
  absl::Status end_;
};

absl::Status Unreadable(ArrowFormat format, const absl::Status& status) {
  if (status.ok()) return status;
  return BadInput("cannot be read as ", format == ArrowFormat::kParquet ? "Parquet" : "Arrow", " (",
                  absl::StripAsciiWhitespace(status.message().substr(0, 300)),
                  "); download or write it again");
}

class ArrowFile : public TableFile {
 public:
  ArrowFile(ArrowFormat format, std::unique_ptr<ArrowTable> table)
      : format_(format), table_(std::move(table)), fields_(table_->fields()) {
    head_.width = fields_.size();
    for (const ArrowTable::Field& field : fields_) {
      head_.names.push_back(DecodeName(absl::StripAsciiWhitespace(field.name)));
    }
  }

  const TableHead& head() const override { return head_; }
  bool IsTyped(size_t column) const override { return fields_[column].is_text; }

  absl::Status Start(std::span<const size_t> columns) override {
    absl::Status faults;
    for (const size_t column : columns) {
      if (!fields_[column].is_nested) continue;
      AddFault(
          BadInput(head_.Describe(column), ": holds a ", fields_[column].type, " in each row; ",
                   "spread it over columns of single values, or list it in data.ignore"),
          faults);
    }
    RETURN_IF_ERROR(faults);
    return Unreadable(format_,
                      table_->Start(columns, static_cast<int64_t>(BlockRows(columns.size()))));
  }

  absl::StatusOr<std::span<const int64_t>> Next() override {
    const absl::StatusOr<int64_t> rows = table_->Next();
    if (!rows.ok()) return Unreadable(format_, rows.status());
    numbers_.resize(*rows);
    std::iota(numbers_.begin(), numbers_.end(), passed_ + 1);
    passed_ += *rows;
    return numbers_;
  }

  absl::StatusOr<std::span<const Cell>> Read(size_t column) override {
    const absl::Status status = table_->Read(column, cells_);
    if (status.ok()) return cells_;
    return BadInput(head_.Describe(column), ": cannot read its ", fields_[column].type, " values (",
                    status.message().substr(0, 300),
                    "); store them as numbers or text, or list it in data.ignore");
  }

 private:
  const ArrowFormat format_;
  const std::unique_ptr<ArrowTable> table_;
  const std::vector<ArrowTable::Field> fields_;
  TableHead head_;
  int64_t passed_ = 0;
  std::vector<int64_t> numbers_;
  std::vector<Cell> cells_;
};

}  // namespace

std::optional<ArrowFormat> ArrowFormatOf(std::string_view content) {
  // A CSV file's first name may start with the same letters, but no control character follows them.
  const auto has_magic = [&](std::string_view magic) {
    return content.starts_with(magic) && std::ranges::any_of(content.substr(0, 64), [](char c) {
             return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c);
           });
  };
  if (has_magic("PAR1")) return ArrowFormat::kParquet;
  if (has_magic("ARROW1")) return ArrowFormat::kFile;
  if (has_magic("\xff\xff\xff\xff")) return ArrowFormat::kStream;
  if (content.starts_with("FEA1") && content.ends_with("FEA1")) return ArrowFormat::kFeather1;
  return std::nullopt;
}

absl::StatusOr<std::unique_ptr<TableFile>> OpenTableFile(std::string_view content,
                                                         const Reading& reading,
                                                         std::span<const size_t> widths) {
  const std::optional<ArrowFormat> format = ArrowFormatOf(content);
  if (!format) {
    ASSIGN_OR_RETURN(TableHead head, FindHead(content, reading, widths));
    ASSIGN_OR_RETURN(const CsvRows rows, RowsOf(content, head.delimiter, reading));
    if (!reading.labelled()) {
      ASSIGN_OR_RETURN(head.width, WidthToPredict(head, rows, reading, widths));
    }
    return std::make_unique<CsvFile>(std::move(head), rows, reading);
  }
  ASSIGN_OR_RETURN(const TablePlugin plugin, LoadTablePlugin());
  absl::StatusOr<std::unique_ptr<ArrowTable>> table;
  plugin.open_table(content, *format, table);
  if (!table.ok()) return Unreadable(*format, table.status());
  auto file = std::make_unique<ArrowFile>(*format, *std::move(table));
  if (file->head().width == 0) return BadInput("has no columns; write it again");
  return file;
}

}  // namespace accrual

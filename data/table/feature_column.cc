#include "data/table/feature_column.h"

#include <limits>

#include "common/base/status.h"
#include "data/faults.h"
#include "data/table/cell_values.h"

namespace accrual {
namespace {

constexpr size_t kManyWords = 50;

}  // namespace

std::string BlockColumn::Place(size_t i) const {
  return absl::StrCat(file, ": row ", rows[i], ", ", head.Describe(column));
}

void TextCensus::Note(const Cell& cell) {
  if (LooksLikeNumber(cell)) return NoteNumber();
  ++words_;
  if (first_words_.size() < kManyWords) first_words_.emplace(cell.text);
}

bool TextCensus::IsText() const {
  if (numbers_ == 0) return words_ > 0;
  // One word among numbers, such as "-" or "unknown", stands for a gap however often it comes.
  if (first_words_.size() == 1) return false;
  // Codes such as tickets' may well be mostly digits, but then far more differ than typos would.
  return words_ > numbers_ || (4 * words_ >= numbers_ && first_words_.size() == kManyWords);
}

FeatureColumn::FeatureColumn(Options options) : options_(std::move(options)) {
  if (options_.encoding == nullptr) return;
  for (const std::string& category : options_.encoding->categories()) {
    indices_.emplace(category, categories_.size());
    categories_.push_back(category);
  }
}

template <typename... Parts>
void FeatureColumn::Fault(const BlockColumn& column, size_t i, const Parts&... parts) {
  if (faults_ == 0) first_fault_ = BadInput(column.Place(i), ": ", parts...);
  ++faults_;
}

void FeatureColumn::ReadValues(const BlockColumn& column, double* values, size_t stride) {
  std::optional<CountingColumn>& count = options_.count;
  for (size_t i = 0; i < column.cells.size(); ++i) {
    // A row without a label still has its place in a count.
    if (count && count->possible()) {
      const std::optional<double> number = NumberOf(column.cells[i]);
      if (number || column.wanted[i] != 0)
        count->Note(number.value_or(0.5), column.starts_file && i == 0);
    }
    if (column.wanted[i] == 0) continue;
    *values = kind() == Kind::kNumber ? ReadNumber(column, i) : ReadCategory(column, i);
    values += stride;
  }
}

void FeatureColumn::ReadKeys(const BlockColumn& column, int64_t* keys, size_t stride) {
  for (size_t i = 0; i < column.cells.size(); ++i) {
    if (column.wanted[i] == 0) continue;
    const Cell& cell = column.cells[i];
    // Most of a click log's cells.
    if (cell.type == Cell::Type::kInteger && !options_.guessed) {
      *keys = cell.integer;
    } else {
      NoteCategorical(column, i);
      *keys = KeyOf(cell);
    }
    keys += stride;
  }
}

double FeatureColumn::ReadNumber(const BlockColumn& column, size_t i) {
  const Cell& cell = column.cells[i];
  if (IsMissing(cell)) {
    ++gaps_;
    if (!options_.takes_gaps) {
      Fault(column, i, "is empty, and the run holds no mean to put there; fill it in, or remove ",
            "the row");
    } else if (!options_.learns && options_.encoding == nullptr) {
      NoteUnseen(column, i);
    }
    return std::numeric_limits<double>::quiet_NaN();
  }
  const std::optional<double> value = NumberOf(cell);
  if (!value) {
    census_.Note(cell);
    Fault(column, i, faults_ > 0 ? "" : Quoted(TextOf(cell)),
          " is not a plain, finite number; write it as one or leave the cell empty",
          options_.learns ? ", or list the column in data.categorical or data.ignore" : "");
    return 0;
  }
  census_.NoteNumber();
  if (cell.type == Cell::Type::kText) {
    const absl::Status mark = column.marks.Note(cell.text, column.rows[i]);
    if (!mark.ok()) Fault(column, i, mark.message());
  }
  return *value;
}

double FeatureColumn::ReadCategory(const BlockColumn& column, size_t i) {
  NoteCategorical(column, i);
  std::string category = CategoryOf(column.cells[i]);
  if (const auto found = indices_.find(category); found != indices_.end()) return found->second;
  if (!options_.learns) {
    NoteUnseen(column, i);
    return -1;
  }
  if (categories_.size() > kMaxOneHot) return -1;  // It will be refused.
  indices_.emplace(category, categories_.size());
  categories_.push_back(std::move(category));
  return static_cast<double>(categories_.size() - 1);
}

void FeatureColumn::NoteCategorical(const BlockColumn& column, size_t i) {
  const Cell& cell = column.cells[i];
  if (options_.guessed && !IsMissing(cell)) census_.Note(cell);
  if (!HasLostDigits(cell)) return;
  if (cell.type == Cell::Type::kText) {
    return Fault(column, i, Quoted(cell.text), " is too large an id for a floating-point number, ",
                 "which gives its neighbours the same value; write the ids with all their digits");
  }
  Fault(column, i, TextOf(cell), " is too large an id for the column's floating-point type, which ",
        "gives its neighbours the same value; store the column as integers or as text");
}

void FeatureColumn::NoteUnseen(const BlockColumn& column, size_t i) {
  if (unseen_ == 0) {
    const Cell& cell = column.cells[i];
    first_unseen_ =
        absl::StrCat(column.Place(i), ": ", IsMissing(cell) ? "a gap" : Quoted(TextOf(cell)));
  }
  ++unseen_;
}

absl::Status FeatureColumn::faults() const { return WithCount(first_fault_, faults_, "cell"); }

std::string FeatureColumn::Warning() const {
  if (unseen_ == 0) return "";
  return absl::StrCat(first_unseen_, " is new to the model, which sees ",
                      kind() == Kind::kNumber ? "the training mean" : "none of its categories",
                      " there",
                      unseen_ > 1 ? absl::StrCat(" (", FormatCount(unseen_), " such cells)") : "");
}

}  // namespace accrual

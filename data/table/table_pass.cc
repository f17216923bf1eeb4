#include "data/table/table_pass.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/faults.h"
#include "data/table/cell_values.h"

namespace accrual {
namespace {

using Kind = FeatureColumn::Kind;

Kind KindOfKnown(const ColumnInputs& column) {
  if (column.is_number()) return Kind::kNumber;
  return column.Is(v1::ColumnEncoding::ONE_HOT) ? Kind::kOneHot : Kind::kEmbedded;
}

std::vector<std::string> FeatureNames(const TableLayout& layout) {
  std::vector<std::string> names;
  for (const size_t column : layout.features) {
    if (column < layout.names.size()) names.push_back(layout.names[column]);
  }
  return names;
}

}  // namespace

TablePass::TablePass(Reading& reading, TableFindings& findings)
    : reading_(reading),
      findings_(findings),
      labels_(findings.classes),
      key_spool_(reading.budget),
      value_spool_(reading.budget) {}

absl::Status TablePass::Run(std::span<const TableSource> files) {
  name_ = files.front().name;
  for (const TableSource& source : files) {
    // Each file's content is freed before the next is read.
    ASSIGN_OR_RETURN(const Bytes content, source.open());
    RETURN_IF_ERROR(Annotate(ReadFile(source.name, content.view), source.name));
    if (key_spool_.failed() || value_spool_.failed()) break;
  }
  const auto keys = static_cast<int64_t>(key_count_);
  keys_ = {ElementType::kInt64, false, {rows_, keys}, {}};
  values_ = {reading_.wide ? ElementType::kFloat64 : ElementType::kFloat32,
             false,
             {rows_, std::ssize(columns_) - keys},
             {}};
  ASSIGN_OR_RETURN(keys_.bytes, Annotate(std::move(key_spool_).Finish(), name_));
  ASSIGN_OR_RETURN(values_.bytes, Annotate(std::move(value_spool_).Finish(), name_));
  return Annotate(labels_.Close(), name_);
}

std::string TablePass::Describe(size_t feature) const {
  return absl::StrCat(name_, ": ", layout().Describe(layout().features[feature]));
}

std::vector<Kind> TablePass::Verdict() const {
  std::vector<Kind> kinds;
  kinds.reserve(columns_.size());
  for (size_t i = 0; i < columns_.size(); ++i) {
    kinds.push_back(guessed_[i] ? KindOf(columns_[i].census().IsText()) : columns_[i].kind());
  }
  return kinds;
}

absl::Status TablePass::faults() const {
  absl::Status all = faults_;
  for (const FeatureColumn& column : columns_) AddFault(column.faults(), all);
  return all;
}

absl::Status TablePass::ReadFile(const std::string& name, std::string_view content) {
  const std::vector<size_t> widths =
      reading_.learns() ? std::vector{findings_.layout.width} : WidthsWithoutHeader(reading_);
  ASSIGN_OR_RETURN(const std::unique_ptr<TableFile> file, OpenTableFile(content, reading_, widths));
  ASSIGN_OR_RETURN(TableLayout found, FindLayout(file->head(), reading_));
  OpenFile open{name, *file, std::move(found), {reading_.data(), file->head().delimiter}};
  const TableLayout& layout = open.layout;
  for (const size_t column : layout.unused_labels)
    WarnOfData(layout.Describe(column), " is taken for the label, and left out");
  RETURN_IF_ERROR(CheckLayout(layout));
  std::set<size_t> used(layout.features.begin(), layout.features.end());
  used.insert(layout.labels.begin(), layout.labels.end());
  used.erase(TableLayout::kLeftOut);
  RETURN_IF_ERROR(file->Start(std::vector(used.begin(), used.end())));
  for (; !key_spool_.failed() && !value_spool_.failed(); open.at_start = false) {
    ASSIGN_OR_RETURN(const std::span<const int64_t> rows, file->Next());
    if (rows.empty()) break;
    RETURN_IF_ERROR(ReadBlock(open, rows));
  }
  std::vector<std::string> places;
  places.reserve(layout.labels.size());
  for (const size_t column : layout.labels) places.push_back(layout.Describe(column));
  labels_.EndFile(name, std::move(places));
  if (const std::string warning = file->Warning(); !warning.empty() && !reading_.again)
    WarnOfData(name, ": ", warning);
  AddFault(Annotate(file->faults(), name), faults_);
  AddFault(Annotate(open.marks.CheckCertain(), name), faults_);
  return absl::OkStatus();
}

// The first training file says which columns there are, and all others must have as many.
absl::Status TablePass::CheckLayout(const TableLayout& layout) {
  const std::vector<std::string> names = FeatureNames(layout);
  if (reading_.learns() && findings_.layout.features.empty()) {
    if (layout.features.empty()) {
      return BadInput("has no feature column; check data.delimiter and data.ignore");
    }
    findings_.layout = layout;
    if (names.empty()) return absl::OkStatus();
    reading_.preprocessing.mutable_columns()->Assign(names.begin(), names.end());
    for (const size_t column : layout.labels)
      reading_.preprocessing.add_label_columns(layout.names[column]);
  }
  const int64_t needed =
      reading_.learns() ? std::ssize(findings_.layout.features) : reading_.column_count();
  if (std::ssize(layout.features) == needed) return absl::OkStatus();
  return BadInput("has ", layout.features.size(), " feature column(s)",
                  names.empty() ? "" : absl::StrCat(" (", QuotedList(names), ")"), ", but the ",
                  reading_.learns() ? "first file has " : "model takes ", needed,
                  "; give it the columns of the training data");
}

absl::Status TablePass::ReadBlock(OpenFile& open, std::span<const int64_t> rows) {
  wanted_.assign(rows.size(), 1);
  const auto read = [&](size_t column) -> absl::StatusOr<BlockColumn> {
    ASSIGN_OR_RETURN(const std::span<const Cell> cells, open.file.Read(column));
    return BlockColumn{cells,     rows,        wanted_, open.at_start,
                       open.name, open.layout, column,  open.marks};
  };
  for (const size_t column : open.layout.labels) {
    ASSIGN_OR_RETURN(const BlockColumn cells, read(column));
    labels_.Read(cells, wanted_);
  }
  labels_.EndBlock(rows, wanted_);
  if (guessed_.empty()) RETURN_IF_ERROR(MakeColumns(open));

  const int64_t count = std::ranges::count(wanted_, 1);
  const size_t value_count = columns_.size() - key_count_;
  block_keys_.resize(rows.size() * key_count_);
  block_values_.assign(rows.size() * value_count, 0);
  for (size_t i = 0, key = 0, value = 0; i < columns_.size(); ++i) {
    if (open.layout.features[i] == TableLayout::kLeftOut) {
      ++value;
      continue;
    }
    ASSIGN_OR_RETURN(const BlockColumn cells, read(open.layout.features[i]));
    if (columns_[i].kind() == Kind::kEmbedded) {
      columns_[i].ReadKeys(cells, &block_keys_[key++], key_count_);
    } else {
      columns_[i].ReadValues(cells, &block_values_[value++], value_count);
    }
  }
  key_spool_.AppendValues<int64_t>(std::span(block_keys_).first(count * key_count_));
  block_values_.resize(count * value_count);
  StoreValues();
  rows_ += count;
  unlabelled_rows_ += std::ssize(rows) - count;
  return absl::OkStatus();
}

absl::Status TablePass::MakeColumns(OpenFile& open) {
  const TableLayout& layout = reading_.learns() ? findings_.layout : open.layout;
  v1::Preprocessing& preprocessing = reading_.preprocessing;
  learns_ = reading_.learns() && !KeepsTrainedEncodings(layout);
  if (reading_.learns() && !learns_) {
    *preprocessing.mutable_encodings() = reading_.trained_with.encodings();
  }
  std::vector<ColumnInputs> known =
      InputsOfColumns(reading_.learns() ? reading_.trained_with : preprocessing);
  known.resize(layout.features.size());
  for (size_t i = 0; i < known.size(); ++i) {
    FeatureColumn::Options options{
        .kind = KindOfKnown(known[i]),
        .encoding = known[i].encoding,
        .takes_gaps = reading_.learns() || !preprocessing.fill().empty()};
    if (learns_) {
      ASSIGN_OR_RETURN(options, Guess(open, i));
    }
    if (reading_.learns() && !reading_.old_rules() && options.kind == Kind::kNumber) {
      options.count.emplace(layout.names.empty() ? "" : layout.names[layout.features[i]]);
    }
    const size_t column = open.layout.features[i];
    typed_.push_back(column != TableLayout::kLeftOut && open.file.IsTyped(column));
    guessed_.push_back(options.guessed);
    if (options.kind == Kind::kEmbedded) ++key_count_;
    columns_.emplace_back(std::move(options));
  }
  rounded_.resize(columns_.size() - key_count_);
  return absl::OkStatus();
}

absl::StatusOr<FeatureColumn::Options> TablePass::Guess(OpenFile& open, size_t feature) const {
  using Options = FeatureColumn::Options;
  if (!findings_.kinds.empty()) return Options{.kind = findings_.kinds[feature], .learns = true};
  if (findings_.layout.IsCategorical(feature)) return Options{.kind = KindOf(true), .learns = true};
  ASSIGN_OR_RETURN(const std::span<const Cell> cells,
                   open.file.Read(open.layout.features[feature]));
  TextCensus census;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (wanted_[i] != 0 && !IsMissing(cells[i])) census.Note(cells[i]);
  }
  return Options{.kind = KindOf(census.IsText()), .learns = true, .guessed = true};
}

void TablePass::StoreValues() {
  if (reading_.wide) return value_spool_.AppendValues<double>(block_values_);
  block_floats_.resize(block_values_.size());
  for (size_t first = 0; first < block_values_.size(); first += rounded_.size()) {
    for (size_t i = 0; i < rounded_.size(); ++i) {
      const double value = block_values_[first + i];
      block_floats_[first + i] = static_cast<float>(value);
      if (!rounded_[i] && std::islessgreater(block_floats_[first + i], value)) rounded_[i] = true;
    }
  }
  value_spool_.AppendValues<float>(block_floats_);
}

// Whether the table has the columns that the weights were trained on, and the job wants no other
// kind for any.
bool TablePass::KeepsTrainedEncodings(const TableLayout& layout) const {
  const v1::Preprocessing& trained = reading_.trained_with;
  const std::vector<ColumnInputs> known = InputsOfColumns(trained);
  if (known.size() != layout.features.size() ||
      !std::ranges::equal(trained.columns(), reading_.preprocessing.columns())) {
    return false;
  }
  for (size_t i = 0; i < known.size(); ++i) {
    const bool categorical = !known[i].is_number() || layout.IsCategorical(i);
    if (KindOfKnown(known[i]) != KindOf(categorical)) return false;
  }
  return true;
}

Kind TablePass::KindOf(bool categorical) const {
  if (!categorical) return Kind::kNumber;
  return HasEmbedding(reading_.job) ? Kind::kEmbedded : Kind::kOneHot;
}

}  // namespace accrual

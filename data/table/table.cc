#include "data/table/table.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <map>
#include <vector>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/faults.h"
#include "data/table/cell_values.h"
#include "data/table/table_inputs.h"
#include "data/table/table_pass.h"

namespace accrual {
namespace {

using Kind = FeatureColumn::Kind;

// They are not merged, since codes such as "m" and "M" may well differ.
void WarnOfLookalikes(const std::string& column, const std::vector<std::string>& categories) {
  std::map<std::string, std::string_view> seen;
  for (const std::string& category : categories) {
    const std::string folded = FoldedName(category);
    const auto [first, is_new] = seen.emplace(absl::StripSuffix(folded, "."), category);
    if (is_new || first->first.empty()) continue;
    return WarnOfData(column, " has both ", Quoted(first->second), " and ", Quoted(category),
                      ", which are two categories; if they are one, spell it one way");
  }
}

class TableReader {
 public:
  TableReader(std::span<const TableSource> files, Reading& reading)
      : files_(files), name_(files.front().name), reading_(reading), budget_(reading.budget) {
    for (const std::string& name : reading.preprocessing.classes()) {
      if (IsMissingMark(name)) findings_.classes.insert(name);
    }
  }

  absl::StatusOr<Part> Read() {
    RETURN_IF_ERROR(ReadRows());
    if (reading_.learns()) RETURN_IF_ERROR(LearnColumns());
    if (reading_.labelled() && reading_.knows_model()) {
      if (auto marks = pass_->labels().MarksThatAreClasses(reading_); !marks.empty()) {
        WarnOfData(name_, ": the model has an output for the label ", QuotedList(marks),
                   ", so that ",
                   "is a class; to leave such rows out, name the others in data.classes");
        findings_.classes = std::move(marks);
        findings_.kinds.clear();
        RETURN_IF_ERROR(ReadRows());
        RETURN_IF_ERROR(LearnColumns());
      }
    }
    if (reading_.again) MeasureFill(*pass_, reading_);
    if (reading_.learns()) LeaveOutCountingColumns();
    std::optional<Array> targets;
    if (reading_.labelled() && reading_.knows_model()) {
      absl::StatusOr<Array> read = pass_->labels().ToTargets(reading_);
      AddFault(read.status(), faults_);
      if (read.ok()) targets = *std::move(read);
    }
    RETURN_IF_ERROR(faults_);
    if (!reading_.again) Warn();
    ASSIGN_OR_RETURN(Part part, Annotate(ToInputs(*pass_, reading_), name_));
    part.labels = std::move(targets);
    return part;
  }

 private:
  absl::Status ReadRows() {
    RETURN_IF_ERROR(RunPass());
    if (std::vector<Kind> kinds = pass_->Verdict();
        !std::ranges::equal(kinds, pass_->columns(), {}, {}, &FeatureColumn::kind)) {
      findings_.kinds = std::move(kinds);
      RETURN_IF_ERROR(RunPass());
    }
    faults_ = pass_->faults();
    if (pass_->rows() > 0) return absl::OkStatus();
    RETURN_IF_ERROR(faults_);
    if (pass_->unlabelled_rows() == 0) return BadInput(name_, ": has no rows; write it again");
    return BadInput(name_, ": no row has a label; fill them in, or name another column in ",
                    "data.label");
  }

  absl::Status RunPass() {
    pass_.reset();
    reading_.budget = budget_;
    pass_ = std::make_unique<TablePass>(reading_, findings_);
    return pass_->Run(files_);
  }

  // Only of training data.
  const TableLayout& layout() const { return findings_.layout; }
  std::string Describe(size_t feature) const {
    return absl::StrCat(name_, ": ", layout().Describe(layout().features[feature]));
  }

  // Decides what becomes of each column, and with that the model, if it follows them.
  absl::Status LearnColumns() {
    v1::Preprocessing& found = reading_.preprocessing;
    if (pass_->learns()) {
      found.clear_encodings();
      for (size_t i = 0; i < pass_->columns().size(); ++i) Encode(i);
    }
    MeasureFill(*pass_, reading_);
    const absl::Status model = reading_.on_columns ? reading_.on_columns(found) : CheckInputCount();
    // After other faults, it may only be their consequence.
    return faults_.ok() ? model : absl::OkStatus();
  }

  void Encode(size_t feature) {
    const FeatureColumn& column = pass_->columns()[feature];
    if (column.kind() == Kind::kNumber && column.gaps() == 0) return;
    if (column.gaps() == pass_->rows()) {
      AddFault(BadInput(Describe(feature), " is empty in every row; list it in data.ignore"),
               faults_);
    }
    if (column.categories().size() > FeatureColumn::kMaxOneHot) {
      AddFault(
          BadInput(Describe(feature), " has over ", FeatureColumn::kMaxOneHot,
                   " different values, such as ", Quoted(column.categories().back()),
                   ", which are too many for one-hot inputs; list it in data.ignore, or start ",
                   "the model with a layer such as `embedding: {dim: 16}`"),
          faults_);
    }
    v1::ColumnEncoding& encoding = *reading_.preprocessing.add_encodings();
    const size_t place = layout().features[feature];
    encoding.set_index(static_cast<int>(feature));
    encoding.set_name(layout().names.empty() ? absl::StrCat(place + 1) : layout().names[place]);
    if (column.kind() == Kind::kNumber) return;
    encoding.set_kind(column.kind() == Kind::kOneHot ? v1::ColumnEncoding::ONE_HOT
                                                     : v1::ColumnEncoding::EMBEDDED);
    // So that the order of the rows has no part in the model's shape.
    std::vector<std::string> categories = column.categories();
    std::ranges::sort(categories);
    std::ranges::stable_sort(categories, {}, ParseNumber);
    encoding.mutable_categories()->Assign(categories.begin(), categories.end());
  }

  absl::Status CheckInputCount() const {
    const v1::Preprocessing& found = reading_.preprocessing;
    if (InputCount(found) == ElementCount(reading_.input())) return absl::OkStatus();
    return BadInput(
        name_, ": has ", found.fill_size(), " feature column(s)",
        found.columns().empty() ? "" : absl::StrCat(" (", QuotedList(found.columns()), ")"),
        found.encodings().empty()
            ? ""
            : absl::StrCat(", whose categories and gaps make ", InputCount(found), " inputs"),
        ", but model.input is ", FormatShape(reading_.input()),
        "; change that or leave it out, or list columns in data.ignore");
  }

  // Such a column keeps its place in the input, so model.input need not change.
  void LeaveOutCountingColumns() {
    v1::Preprocessing& found = reading_.preprocessing;
    const bool has_input = !reading_.job.model().input().empty();
    for (size_t i = 0; i < pass_->columns().size(); ++i) {
      const std::optional<CountingColumn>& count = pass_->columns()[i].count();
      const size_t column = layout().features[i];
      if (!count || std::ranges::count(layout().kept, column) > 0) continue;
      if (!count->Counts()) continue;
      // In a regression, consecutive numbers may be a real feature, such as a year.
      const bool is_measure = reading_.job.loss() == v1::Job::MSE && !count->starts_at_0_or_1();
      if (!count->has_id_name() && is_measure) continue;
      const std::string_view fault = " only numbers the rows, which can give their labels away";
      if (!count->has_id_name() || reading_.input().size() > 1 ||
          found.counting_columns_size() + 1 == std::ssize(pass_->columns())) {
        AddFault(BadInput(Describe(i), fault, "; list it in data.ignore",
                          has_input ? " and make model.input one smaller" : "",
                          ", or list it in data.keep to train on it"),
                 faults_);
        continue;
      }
      WarnOfData(layout().Describe(column), fault, ", so it is left out, and the model sees 0 in ",
                 "its place; list it in data.keep to train on it");
      found.add_counting_columns(layout().names[column]);
    }
  }

  void Warn() const {
    if (pass_->unlabelled_rows() > 0) {
      WarnOfData(name_, files_.size() > 1 ? " and the other files" : "", ": ",
                 FormatCount(pass_->unlabelled_rows()), " row(s) have no label, and are left out");
    }
    for (size_t i = 0; i < pass_->columns().size(); ++i) {
      const FeatureColumn& column = pass_->columns()[i];
      if (const std::string warning = column.Warning(); !warning.empty()) WarnOfData(warning);
      if (pass_->learns() && !column.categories().empty())
        WarnOfLookalikes(Describe(i), column.categories());
      const std::optional<CountingColumn>& count = column.count();
      if (!count || count->Counts() || std::ranges::count(layout().kept, layout().features[i]) > 0)
        continue;
      if (!pass_->IsTyped(i) && !count->names_things()) continue;
      WarnOfData(Describe(i), pass_->IsTyped(i) ? " is text" : " is named as an id is",
                 ", but holds numbers, and is trained on as a quantity; list it in ",
                 "data.categorical, or in data.keep if it is one");
    }
  }

  const std::span<const TableSource> files_;
  const std::string& name_;
  Reading& reading_;
  const SpoolBudget budget_;  // As each pass starts with it.
  TableFindings findings_;
  std::unique_ptr<TablePass> pass_;
  absl::Status faults_;
};

}  // namespace

absl::StatusOr<Part> ReadTable(std::span<const TableSource> files, Reading& reading) {
  return TableReader(files, reading).Read();
}

}  // namespace accrual

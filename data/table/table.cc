#include "data/table/table.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "data/faults.h"
#include "data/table/cell_values.h"
#include "data/table/table_encodings.h"
#include "data/table/table_inputs.h"
#include "data/table/table_pass.h"
#include "data/table/table_warnings.h"

namespace accrual {
namespace {

using Kind = FeatureColumn::Kind;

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
    if (reading_.learns()) AddFault(LeaveOutCountingColumns(*pass_, reading_), faults_);
    std::optional<Array> targets;
    if (reading_.labelled() && reading_.knows_model()) {
      absl::StatusOr<Array> read = pass_->labels().ToTargets(reading_);
      AddFault(read.status(), faults_);
      if (read.ok()) targets = *std::move(read);
    }
    RETURN_IF_ERROR(faults_);
    if (!reading_.again) WarnOfTable(*pass_, files_.size());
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

  // Decides what becomes of each column, and with that the model, if it follows them.
  absl::Status LearnColumns() {
    if (pass_->learns()) AddFault(LearnEncodings(*pass_, reading_), faults_);
    MeasureFill(*pass_, reading_);
    absl::Status model;
    if (reading_.on_columns) model = reading_.on_columns(reading_.preprocessing);
    if (model.ok()) model = Annotate(CheckInputCount(reading_), name_);
    // After other faults, it may only be their consequence.
    return faults_.ok() ? model : absl::OkStatus();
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

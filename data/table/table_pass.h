#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>
#include <vector>

#include "data/reading.h"
#include "data/table/feature_column.h"
#include "data/table/label_cells.h"
#include "data/table/table.h"
#include "data/table/table_file.h"
#include "data/table/table_layout.h"

namespace accrual {

// What the first training file shows, and a first pass has found out.
struct TableFindings {
  TableLayout layout = {};  // Without features until that file has been opened.
  // Of each feature column. Empty until a first pass has been through all rows.
  std::vector<FeatureColumn::Kind> kinds = {};
  // The labels that are classes, although they are spelled as a missing cell is.
  std::set<std::string, std::less<>> classes = {};
};

// Reads all of a table's rows once. In training data, it guesses each column's kind from the first
// block, so that most tables need no second pass.
class TablePass {
 public:
  TablePass(Reading& reading, TableFindings& findings);

  // Fails only where it cannot go on. Any other faults are in faults().
  absl::Status Run(std::span<const TableSource> files);

  // Of the first file.
  const std::string& name() const { return name_; }
  // These two are only of training data.
  const TableLayout& layout() const { return findings_.layout; }
  std::string Describe(size_t feature) const;

  // Whether the columns' encodings are to be learned from these rows.
  bool learns() const { return learns_; }
  int64_t rows() const { return rows_; }
  int64_t unlabelled_rows() const { return unlabelled_rows_; }
  const std::vector<FeatureColumn>& columns() const { return columns_; }
  // What each column has turned out to be.
  std::vector<FeatureColumn::Kind> Verdict() const;
  // Whether the first file says that this feature column is text.
  bool IsTyped(size_t feature) const { return typed_[feature]; }
  const LabelCells& labels() const { return labels_; }
  absl::Status faults() const;

  // Each has a row for every example: of the embedded columns, and of all others.
  const Array& keys() const { return keys_; }
  const Array& values() const { return values_; }
  // For each column of values(), whether float32 has rounded any.
  const std::vector<bool>& rounded() const { return rounded_; }

 private:
  struct OpenFile {
    const std::string& name;
    TableFile& file;
    TableLayout layout;
    DecimalMarks marks;
    bool at_start = true;
  };

  absl::Status ReadFile(const std::string& name, std::string_view content);
  absl::Status CheckLayout(const TableLayout& layout);
  absl::Status ReadBlock(OpenFile& open, std::span<const int64_t> rows);
  absl::Status MakeColumns(OpenFile& open);
  absl::StatusOr<FeatureColumn::Options> Guess(OpenFile& open, size_t feature) const;
  void StoreValues();
  bool KeepsTrainedEncodings(const TableLayout& layout) const;
  FeatureColumn::Kind KindOf(bool categorical) const;

  Reading& reading_;
  TableFindings& findings_;
  std::string name_;
  bool learns_ = false;
  std::vector<FeatureColumn> columns_;
  std::vector<bool> guessed_;
  std::vector<bool> typed_;
  size_t key_count_ = 0;
  int64_t rows_ = 0;
  int64_t unlabelled_rows_ = 0;
  absl::Status faults_;
  LabelCells labels_;
  Spool key_spool_;
  Spool value_spool_;
  Array keys_;
  Array values_;
  std::vector<bool> rounded_;

  // Of one block.
  std::vector<uint8_t> wanted_;
  std::vector<int64_t> block_keys_;
  std::vector<double> block_values_;
  std::vector<float> block_floats_;
};

}  // namespace accrual

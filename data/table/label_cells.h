#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>
#include <vector>

#include "data/array/array.h"
#include "data/reading.h"
#include "data/table/feature_column.h"

namespace accrual {

// Keeps a table's labels as text until the model is known, which may follow from the other columns.
class LabelCells {
 public:
  // `names` are classes, even if they are spelled as a missing cell is.
  explicit LabelCells(std::set<std::string, std::less<>> names) : names_(std::move(names)) {}

  // Takes a block's label columns in turn, and clears `wanted` where a row has no label.
  void Read(const BlockColumn& column, std::span<uint8_t> wanted);
  void EndBlock(std::span<const int64_t> rows, std::span<const uint8_t> wanted);
  // `places` describe its label columns.
  void EndFile(std::string file, std::vector<std::string> places);
  // Call it once, before the next two.
  absl::Status Close();

  // Such labels as NA, if the model has just as many classes as there are labels with them.
  std::set<std::string, std::less<>> MarksThatAreClasses(Reading& reading) const;
  absl::StatusOr<Array> ToTargets(Reading& reading) const;

 private:
  struct File {
    std::string name;
    std::vector<std::string> places;
    int64_t rows;
  };

  const std::set<std::string, std::less<>> names_;
  std::set<std::string, std::less<>> marks_;  // Those that were met, and are not empty.
  std::vector<std::vector<std::string>> block_;
  absl::Status fault_;
  std::vector<File> files_;
  int64_t rows_in_file_ = 0;
  // For each label: its row's number, its length and its text.
  SpoolBudget budget_;
  Spool spool_{budget_};
  Bytes records_;
};

}  // namespace accrual

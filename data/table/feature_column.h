#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/status/status.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/numbers.h"
#include "data/table/cell.h"
#include "data/table/counting_column.h"
#include "data/table/table_head.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

// One column of a block of rows.
struct BlockColumn {
  std::span<const Cell> cells;
  std::span<const int64_t> rows;    // Their numbers in the file.
  std::span<const uint8_t> wanted;  // For each row; one without a label is not.
  bool starts_file;
  const std::string& file;
  const TableHead& head;
  size_t column;
  DecimalMarks& marks;

  // As in "a.csv: row 3, column 2 ('age')".
  std::string Place(size_t i) const;
};

// Tells a column of text from one of numbers, even if some of these have typos.
class TextCensus {
 public:
  // Of a cell that is not missing.
  void Note(const Cell& cell);
  void NoteNumber() { ++numbers_; }

  bool IsText() const;

 private:
  int64_t numbers_ = 0;
  int64_t words_ = 0;
  absl::flat_hash_set<std::string> first_words_;
};

// Reads one feature column through all of a table's files.
class FeatureColumn {
 public:
  enum class Kind : uint8_t { kNumber, kOneHot, kEmbedded };

  // Beyond this, a column needs an embedding layer.
  static constexpr size_t kMaxOneHot = 100;

  struct Options {
    Kind kind = Kind::kNumber;
    // Unless it learns from the rows, it follows `encoding`, which is null for a plain number.
    bool learns = false;
    const v1::ColumnEncoding* encoding = nullptr;
    // Whether `kind` is only a guess, which census() is to confirm.
    bool guessed = false;
    bool takes_gaps = true;
    std::optional<CountingColumn> count = {};
  };

  explicit FeatureColumn(Options options);

  Kind kind() const { return options_.kind; }

  // Each writes a value for every wanted row, `stride` apart. A missing number is NaN, and a
  // category has its index in categories(), or -1.
  void ReadValues(const BlockColumn& column, double* values, size_t stride);
  void ReadKeys(const BlockColumn& column, int64_t* keys, size_t stride);

  const TextCensus& census() const { return census_; }
  const std::optional<CountingColumn>& count() const { return options_.count; }
  // In the order in which they were met.
  const std::vector<std::string>& categories() const { return categories_; }
  int64_t gaps() const { return gaps_; }

  // The first of them, and how many there are.
  absl::Status faults() const;
  // Of cells that are unlike any in the training rows. Empty if there are none.
  std::string Warning() const;

 private:
  double ReadNumber(const BlockColumn& column, size_t i);
  double ReadCategory(const BlockColumn& column, size_t i);
  void NoteCategorical(const BlockColumn& column, size_t i);
  void NoteUnseen(const BlockColumn& column, size_t i);
  template <typename... Parts>
  void Fault(const BlockColumn& column, size_t i, const Parts&... parts);

  Options options_;
  TextCensus census_;
  std::vector<std::string> categories_;
  absl::flat_hash_map<std::string, int> indices_;
  int64_t gaps_ = 0;
  int64_t faults_ = 0;
  absl::Status first_fault_;
  int64_t unseen_ = 0;
  std::string first_unseen_;
};

}  // namespace accrual

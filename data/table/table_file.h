#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>

#include "data/reading.h"
#include "data/table/arrow_plugin.h"
#include "data/table/cell.h"
#include "data/table/table_head.h"

namespace accrual {

// One file of a table, which is read in blocks of rows, and each block column by column.
class TableFile {
 public:
  virtual ~TableFile() = default;

  virtual const TableHead& head() const = 0;
  // Whether the file itself says that the column is text.
  virtual bool IsTyped(size_t /*column*/) const { return false; }

  // Call it once, with all columns that will be read, in ascending order.
  virtual absl::Status Start(std::span<const size_t> columns) = 0;
  // Moves on to the next block, and returns its rows' numbers: none at the end.
  virtual absl::StatusOr<std::span<const int64_t>> Next() = 0;
  // Valid until the next call.
  virtual absl::StatusOr<std::span<const Cell>> Read(size_t column) = 0;
  // Of the rows that Next has passed over.
  virtual absl::Status faults() const { return absl::OkStatus(); }
  // Of those that it has passed over although they may be rows to predict. Empty if there are none.
  virtual std::string Warning() const { return ""; }
};

// Empty if the file is none of Parquet, Arrow and Feather.
std::optional<ArrowFormat> ArrowFormatOf(std::string_view content);

// `content` is of one of those formats, or else text in UTF-8 or Windows-1252. It must outlive the
// file. `widths` are as for FindHead.
absl::StatusOr<std::unique_ptr<TableFile>> OpenTableFile(std::string_view content,
                                                         const Reading& reading,
                                                         std::span<const size_t> widths);

}  // namespace accrual

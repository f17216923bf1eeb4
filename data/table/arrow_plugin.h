// Arrow's readers of Parquet and of its own files, in the same library as its CSV parser.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/table/cell.h"

namespace accrual {

enum class ArrowFormat : uint8_t { kParquet, kFile, kStream, kFeather1 };

// Errors are in Arrow's words.
class ArrowTable {
 public:
  struct Field {
    std::string name;
    std::string type;
    bool is_text = false;
    bool is_nested = false;  // Then it cannot be read.
  };

  virtual ~ArrowTable() = default;

  virtual std::vector<Field> fields() const = 0;
  // Call it once, before the next two. `columns` ascend.
  virtual absl::Status Start(std::span<const size_t> columns, int64_t most_rows) = 0;
  // Moves on to the next rows, and returns how many they are: 0 at the end.
  virtual absl::StatusOr<int64_t> Next() = 0;
  // Their cells in one of the columns, whose text is valid until the next call.
  virtual absl::Status Read(size_t column, std::vector<Cell>& cells) = 0;
};

}  // namespace accrual

// `content` must outlive the table.
extern "C" void AccrualOpenTable(std::string_view content, accrual::ArrowFormat format,
                                 absl::StatusOr<std::unique_ptr<accrual::ArrowTable>>& table);

#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <string>

#include "data/part.h"
#include "data/reading.h"

namespace accrual {

struct TableSource {
  std::string name;  // For messages.
  // Gives the file's content, as OpenTableFile takes it. It may be called again.
  std::function<absl::StatusOr<Bytes>()> open;
};

// Reads a table's files into a single part. An error names the first fault of each column.
absl::StatusOr<Part> ReadTable(std::span<const TableSource> files, Reading& reading);

}  // namespace accrual

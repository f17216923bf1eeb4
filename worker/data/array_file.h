#pragma once

#include <filesystem>

#include "worker/data/array.h"

namespace accrual {

// Reads an IDX or NPY file, going by its content. A plain file is mapped, and a gzipped one is
// unpacked into memory.
absl::StatusOr<Array> LoadArray(const std::filesystem::path& path);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "common/store/input_files.h"
#include "data/array/array.h"

namespace accrual {

// An array that stays in its bucket, and whose rows are fetched as they are needed.
struct RemoteArray {
  // Nothing unless the object is a plain NPY file in C order, or a plain IDX file.
  static absl::StatusOr<std::optional<RemoteArray>> Open(const InputFiles& files,
                                                         const std::string& url);

  int64_t rows() const { return layout.rows(); }
  // The rows from `first` on: one, and then as many more as fit in `most_bytes`.
  absl::StatusOr<Array> Fetch(int64_t first, size_t most_bytes) const;

  InputFiles files;
  std::string url;
  Array layout;  // Without bytes.
  uint64_t offset = 0;
  uint64_t fingerprint = 0;  // See ScanRemoteArrays.
};

// What a pass over all rows fetches at once.
inline constexpr size_t kSlabBytes = size_t{32} << 20;

}  // namespace accrual

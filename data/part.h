#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/store/input_files.h"
#include "data/array/array.h"
#include "data/array/remote_array.h"
#include "data/image/image.h"
#include "data/spool.h"
#include "kernels/sparse_linear.h"

namespace accrual {

struct SparseRows {
  Bytes entries;  // SparseEntry, with indices as in the file, and rising within a row.
  Bytes ends;     // For each row, a uint64_t count of the entries up to its end.
  uint32_t first_index = 0;

  int64_t rows() const { return std::ssize(ValuesIn<uint64_t>(ends)); }
  std::span<const SparseEntry> Row(int64_t row) const {
    const std::span<const uint64_t> counts = ValuesIn<uint64_t>(ends);
    return ValuesIn<SparseEntry>(entries)
        .first(counts[row])
        .subspan(row == 0 ? 0 : counts[row - 1]);
  }
};

struct ImageFiles {
  std::vector<std::string> paths;
  uint64_t fingerprint = 0;
  Orientation orientation = Orientation::kAnyTag;
  InputFiles files = {};

  int64_t rows() const { return std::ssize(paths); }
};

// Whether rows of this shape are images with the input's channels, whatever their size.
inline bool HoldsImages(std::span<const int64_t> row, const Shape& input) {
  constexpr int64_t kMaxSide = 65536;
  if (input.size() != 3 || row.size() < 2 || row.size() > 3) return false;
  // A last dimension of 1 is a channel in the wrong place.
  return (row.size() == 3 ? row[0] : 1) == input[0] && row.back() > 1 &&
         std::ranges::max(row) <= kMaxSide;
}

// Examples that are stored together, and have been checked against the model.
struct Part {
  std::variant<Array, SparseRows, ImageFiles, RemoteArray> features;
  std::optional<Array> labels = {};
  bool is_table = false;
  // For each of a table's features, whether float32 has rounded any of its values.
  std::vector<bool> rounded = {};
  // Of a table: int64 keys, one for each embedded column, and how many rows were left out.
  std::optional<Array> keys = {};
  int64_t unlabelled_rows = 0;

  int64_t rows() const {
    return std::visit([](const auto& rows) { return rows.rows(); }, features);
  }
  // Whether reading a row may take a request to a store.
  bool is_remote() const {
    const auto* images = std::get_if<ImageFiles>(&features);
    if (images == nullptr) return std::holds_alternative<RemoteArray>(features);
    return std::ranges::any_of(images->paths, IsObjectUrl);
  }
};

}  // namespace accrual

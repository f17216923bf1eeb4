#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <vector>

#include "data/image/view.h"
#include "data/part.h"
#include "data/row_window.h"

namespace accrual {

// All rows of a source's parts, unscaled. Immutable, so threads may share it.
class Examples {
 public:
  // One thread's memory for Read.
  struct Scratch {
    Image image;
    std::vector<float> planes;
    std::vector<double> wide;
    Resampler resampler;
    RowWindow window;
    bool in_order = false;  // Whether the rows after this one will be read next.
  };

  Examples(std::vector<Part> parts, v1::Data data, Shape input);

  int64_t rows() const { return ends_.back(); }
  int64_t feature_count() const { return feature_count_; }
  int64_t key_count() const { return std::ssize(keys()) / rows(); }
  bool resizes() const { return data_.has_resize(); }
  const std::vector<Part>& parts() const { return parts_; }

  // Null unless the rows are of that kind.
  const SparseRows* sparse() const { return std::get_if<SparseRows>(&parts_.front().features); }
  const ImageFiles* images() const { return std::get_if<ImageFiles>(&parts_.front().features); }

  // In PyTorch's order. With a `key`, the row is augmented. Any `offsets` are subtracted from their
  // channels before the values become float32; sparse rows have none.
  absl::Status Read(int64_t row, std::optional<uint64_t> key, std::span<const double> offsets,
                    Scratch& scratch, float* out) const;
  // A row of an array, in float64.
  absl::StatusOr<std::vector<double>> ReadWide(int64_t row) const;
  void ReadTargets(int64_t row, std::span<float> targets) const;
  // Of all rows, one row after another.
  std::span<const int64_t> keys() const;

 private:
  // The part, and the row within it.
  std::pair<const Part&, int64_t> Locate(int64_t row) const;
  void ReadArray(const Array& array, int64_t row, std::optional<uint64_t> key,
                 std::span<const double> offsets, Scratch& scratch, float* out) const;
  ImageSize input_size() const {
    return {static_cast<int>(input_[1]), static_cast<int>(input_[2])};
  }

  const std::vector<Part> parts_;
  const v1::Data data_;
  const Shape input_;
  const int64_t feature_count_;
  std::vector<int64_t> ends_;
};

}  // namespace accrual

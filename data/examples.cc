#include "data/examples.h"

#include <algorithm>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr size_t kMaxImageBytes = size_t{1} << 30;

// A local file is not mapped, which is slower for small ones.
absl::StatusOr<Bytes> ReadImage(const ImageFiles& images, int64_t row) {
  const std::string& path = images.paths[row];
  if (IsObjectUrl(path)) return images.files.Map(path);
  ASSIGN_OR_RETURN(std::string content, ReadFile(path, kMaxImageBytes));
  return Bytes::Of(std::move(content));
}

template <typename T>
void SubtractOffsets(std::span<const double> offsets, std::span<const T> values, float* out) {
  const size_t per_channel = values.size() / offsets.size();
  for (size_t c = 0; c < offsets.size(); ++c) {
    for (const T value : values.subspan(c * per_channel, per_channel)) {
      *out = static_cast<float>(value - offsets[c]);
      ++out;
    }
  }
}

}  // namespace

Examples::Examples(std::vector<Part> parts, v1::Data data, Shape input)
    : parts_(std::move(parts)),
      data_(std::move(data)),
      input_(std::move(input)),
      feature_count_(ElementCount(input_)) {
  for (const Part& part : parts_) ends_.push_back((ends_.empty() ? 0 : ends_.back()) + part.rows());
}

absl::Status Examples::Read(int64_t row, std::optional<uint64_t> key,
                            std::span<const double> offsets, Scratch& scratch, float* out) const {
  if (const SparseRows* rows = sparse()) {
    std::fill_n(out, feature_count_, 0);
    for (const SparseEntry entry : rows->Row(row))
      out[entry.index - rows->first_index] = entry.value;
  } else if (const ImageFiles* files = images()) {
    Image& image = scratch.image;
    ASSIGN_OR_RETURN(const Bytes file, ReadImage(*files, row));
    RETURN_IF_ERROR(
        Annotate(DecodeImage(file.view, static_cast<int>(input_[0]), image, files->orientation),
                 files->paths[row]));
    scratch.resampler.Render(
        image, ChooseView(data_, {image.height, image.width}, input_size(), key), out);
    if (!offsets.empty()) SubtractOffsets<float>(offsets, std::span(out, feature_count_), out);
  } else {
    const auto [part, index] = Locate(row);
    ASSIGN_OR_RETURN(const ArrayRow found, scratch.window.Find(part, index, scratch.in_order));
    ReadArray(*found.array, found.index, key, offsets, scratch, out);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<double>> Examples::ReadWide(int64_t row) const {
  const auto [part, index] = Locate(row);
  RowWindow window;
  ASSIGN_OR_RETURN(const ArrayRow found, window.Find(part, index, /*in_order=*/false));
  std::vector<double> values(ElementCount(found.array->row_shape()));
  found.array->ReadWide(found.index * std::ssize(values), values);
  return values;
}

void Examples::ReadTargets(int64_t row, std::span<float> targets) const {
  const auto [part, index] = Locate(row);
  if (part.labels) part.labels->Read(index * std::ssize(targets), targets);
}

// Only a table has any, and it is a single part.
std::span<const int64_t> Examples::keys() const {
  const std::optional<Array>& keys = parts_.front().keys;
  return keys ? ValuesIn<int64_t>(keys->bytes) : std::span<const int64_t>();
}

std::pair<const Part&, int64_t> Examples::Locate(int64_t row) const {
  const size_t index = std::ranges::upper_bound(ends_, row) - ends_.begin();
  return {parts_[index], row - (index == 0 ? 0 : ends_[index - 1])};
}

void Examples::ReadArray(const Array& array, int64_t row, std::optional<uint64_t> key,
                         std::span<const double> offsets, Scratch& scratch, float* out) const {
  const auto read = [&](std::span<float> values) {
    if (offsets.empty()) return array.Read(row * std::ssize(values), values);
    scratch.wide.resize(values.size());
    array.ReadWide(row * std::ssize(values), scratch.wide);
    SubtractOffsets<double>(offsets, scratch.wide, values.data());
  };
  if (!key && !data_.has_resize()) return read(std::span(out, feature_count_));
  const std::span<const int64_t> shape = std::span(array.shape).subspan(1);
  // A flat row, or one with spare dimensions, is of the input's size.
  ImageSize size = input_size();
  const bool flat =
      ElementCount(shape) == feature_count_ && std::ranges::count(shape, feature_count_) > 0;
  if (!flat && HoldsImages(shape, input_))
    size = {static_cast<int>(shape[shape.size() - 2]), static_cast<int>(shape.back())};
  scratch.planes.resize(ElementCount(shape));
  read(scratch.planes);
  scratch.resampler.Render(scratch.planes.data(), static_cast<int>(input_[0]), size,
                           ChooseView(data_, size, input_size(), key), out);
}

}  // namespace accrual

#include "data/dataset.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "common/base/host.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "data/fingerprint.h"

namespace accrual {
namespace {

constexpr int kMaxDecoders = 32;
// They mostly wait for a store.
constexpr int kFetchers = 32;
// Minibatches use the keys from 0 up, so this one cannot collide with them.
constexpr uint64_t kAugmentationKey = UINT64_MAX;

}  // namespace

int64_t Dataset::RowReader::ExampleOf(int64_t row) const {
  if (!options.split) return row;
  return options.held_back ? options.split->ValidationRow(row) : options.split->TrainRow(row);
}

absl::Status Dataset::RowReader::Read(uint32_t row, uint64_t seed, Examples::Scratch& scratch,
                                      float* out) const {
  std::optional<uint64_t> key;
  if (options.augments) key = RandomBits(RandomBits(seed, kAugmentationKey), row);
  RETURN_IF_ERROR(examples->Read(ExampleOf(row), key, options.offsets, scratch, out));
  const size_t per_scaling = examples->feature_count() / options.scalings.size();
  for (const Scaling scaling : options.scalings) {
    for (float& value : std::span(out, per_scaling)) value = value * scaling.factor + scaling.shift;
    out += per_scaling;
  }
  return absl::OkStatus();
}

Dataset::Dataset(std::shared_ptr<const Examples> examples, Options options)
    : reader_(std::make_shared<RowReader>(std::move(examples), std::move(options))) {
  const bool remote = std::ranges::any_of(reader_->examples->parts(), &Part::is_remote);
  if (!remote && reader_->examples->images() == nullptr) return;
  const int threads = remote ? kFetchers : std::min(UsableCpus(), kMaxDecoders);
  read_ahead_ = std::make_unique<ReadAhead>(threads, feature_count(), [&] {
    return [reader = reader_, scratch = Examples::Scratch()](uint32_t row, uint64_t seed,
                                                             float* out) mutable {
      return reader->Read(row, seed, scratch, out);
    };
  });
}

int64_t Dataset::rows() const {
  const Options& options = reader_->options;
  if (!options.split) return examples().rows();
  return options.held_back ? options.split->validation_rows() : options.split->train_rows();
}

const Part* Dataset::PlainPart() const {
  const std::vector<Part>& parts = examples().parts();
  const bool plain = parts.size() == 1 && std::holds_alternative<Array>(parts[0].features) &&
                     !reader_->options.augments && reader_->options.offsets.empty() &&
                     !examples().resizes() && feature_count() > 0;
  return plain ? parts.data() : nullptr;
}

v1::DataInfo Dataset::Describe() const {
  v1::DataInfo info;
  info.set_rows(rows());
  // The training side's fingerprint covers both sides of a split.
  if (!reader_->options.held_back)
    info.set_fingerprint(Fingerprint(examples().parts()) ^ reader_->options.fingerprint);
  return info;
}

// Consecutive rows of an array, as a validation has them, come faster in one request.
bool Dataset::ReadsAhead(Rows rows) const {
  if (read_ahead_ == nullptr) return false;
  const auto is_gap = [](uint32_t row, uint32_t next) { return next != row + 1; };
  return examples().images() != nullptr || rows.size() < 2 ||
         std::ranges::adjacent_find(rows, is_gap) != rows.end();
}

void Dataset::Expect(Rows rows, uint64_t seed) const {
  if (ReadsAhead(rows)) read_ahead_->Expect(rows, seed);
}

absl::Status Dataset::Gather(Rows rows, uint64_t seed, Examples::Scratch& scratch,
                             float* features) const {
  if (feature_count() == 0) return absl::OkStatus();
  if (ReadsAhead(rows)) return read_ahead_->Take(rows, seed, features);
  scratch.in_order = true;
  for (const uint32_t row : rows) {
    RETURN_IF_ERROR(reader_->Read(row, seed, scratch, features));
    features += feature_count();
  }
  return absl::OkStatus();
}

void Dataset::GatherTargets(Rows rows, float* targets) const {
  for (const uint32_t row : rows) {
    examples().ReadTargets(ExampleOf(row), std::span(targets, target_count()));
    targets += target_count();
  }
}

// A few rows at a time, so that their cache misses overlap, and each column gets whole cache lines.
void Dataset::GatherKeys(Rows rows, int64_t* keys) const {
  const int64_t width = key_count();
  const int64_t* all = examples().keys().data();
  std::array<const int64_t*, 16> sources{};
  for (size_t first = 0; first < rows.size(); first += sources.size()) {
    const size_t count = std::min(sources.size(), rows.size() - first);
    for (size_t i = 0; i < count; ++i) sources[i] = all + ExampleOf(rows[first + i]) * width;
    for (int64_t column = 0; column < width; ++column) {
      int64_t* out = keys + column * rows.size() + first;
      for (size_t i = 0; i < count; ++i) out[i] = sources[i][column];
    }
  }
}

absl::Status ForEachRow(const Dataset& dataset,
                        absl::FunctionRef<void(std::span<const float>)> consume) {
  constexpr int64_t kValuesAtOnce = int64_t{1} << 24;
  const int64_t width = dataset.feature_count();
  const int64_t batch = std::clamp<int64_t>(kValuesAtOnce / std::max<int64_t>(width, 1), 1, 128);
  std::vector<uint32_t> rows;
  std::vector<float> values(batch * width);
  Examples::Scratch scratch;
  for (int64_t first = 0; first < dataset.rows(); first += batch) {
    rows.resize(std::min(batch, dataset.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
    RETURN_IF_ERROR(dataset.Gather(rows, 0, scratch, values.data()));
    for (size_t i = 0; i < rows.size(); ++i) consume(std::span(values).subspan(i * width, width));
  }
  return absl::OkStatus();
}

}  // namespace accrual

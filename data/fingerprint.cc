#include "data/fingerprint.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>

#include "common/base/status.h"

namespace accrual {
namespace {

uint64_t Hash(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t HashLayout(const Array& array, uint64_t seed) {
  return Hash(absl::StrCat(static_cast<int>(array.type), " ", array.big_endian, " ",
                           FormatShape(array.shape)),
              seed);
}

uint64_t Hash(const Array& array, uint64_t seed) {
  return Hash(array.bytes.view, HashLayout(array, seed));
}

uint64_t Hash(const RemoteArray& array, uint64_t /*seed*/) { return array.fingerprint; }

uint64_t Hash(const SparseRows& rows, uint64_t seed) {
  return Hash(rows.entries.view, Hash(rows.ends.view, seed));
}

uint64_t Hash(const ImageFiles& images, uint64_t seed) {
  return Hash(absl::StrCat(images.fingerprint), seed);
}

uint64_t HashAllButFeatures(const Part& part, uint64_t sum) {
  if (part.labels) sum = Hash(*part.labels, sum);
  return part.keys ? Hash(*part.keys, sum) : sum;
}

uint64_t Hash(const Part& part, uint64_t sum) {
  sum = HashAllButFeatures(part, sum);
  return std::visit([&](const auto& features) { return Hash(features, sum); }, part.features);
}

absl::Status Scan(RemoteArray& array, uint64_t seed) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_64bits_reset_withSeed(state.get(), HashLayout(array.layout, seed));
  for (int64_t first = 0; first < array.rows();) {
    ASSIGN_OR_RETURN(const Array slab, array.Fetch(first, kSlabBytes));
    RETURN_IF_ERROR(Annotate(CheckFinite(slab, first), array.url));
    XXH3_64bits_update(state.get(), slab.bytes.view.data(), slab.bytes.view.size());
    first += slab.rows();
  }
  array.fingerprint = XXH3_64bits_digest(state.get());
  return absl::OkStatus();
}

}  // namespace

uint64_t Fingerprint(std::span<const Part> parts) {
  uint64_t sum = 0;
  for (const Part& part : parts) sum = Hash(part, sum);
  return sum;
}

absl::Status ScanRemoteArrays(std::span<Part> parts, bool for_run) {
  if (std::ranges::none_of(parts, &Part::is_remote)) return absl::OkStatus();
  uint64_t sum = 0;
  for (Part& part : parts) {
    auto* array = std::get_if<RemoteArray>(&part.features);
    if (array != nullptr && (for_run || !array->layout.is_integer()))
      RETURN_IF_ERROR(Scan(*array, HashAllButFeatures(part, sum)));
    if (for_run) sum = Hash(part, sum);
  }
  return absl::OkStatus();
}

}  // namespace accrual

#include "server/shard/contribution.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <span>

#include "common/base/denormals.h"
#include "kernels/cpu/vector_math.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

uint64_t HashFloats(std::span<const float> values, uint64_t hash) {
  const ScopedFlushDenormals flush;  // As the update does.
  std::array<float, kBlockElements> block;
  while (!values.empty()) {
    const size_t count = std::min(block.size(), values.size());
    for (size_t i = 0; i < count; ++i) block[i] = values[i] + 0.0F;  // -0 + 0 is 0.
    hash = XXH3_64bits_withSeed(block.data(), count * sizeof(float), hash);
    values = values.subspan(count);
  }
  return hash;
}

}  // namespace

const float* Contribution::SumBlock(size_t begin, size_t size, float* sum) const {
  const float* so_far = values.data() + begin;
  for (const HostBuffer& addend : addends) {
    AddFloats(so_far, 1, addend.data() + begin, sum, size);
    so_far = sum;
  }
  return so_far;
}

Contribution ContributionOf(const v1::Order::Settle& settle, HostBuffer values, RowSet tables) {
  return {.round = settle.round(),
          .first = settle.first(),
          .count = settle.count(),
          .version = settle.version(),
          .values = std::move(values),
          .unused = {settle.unused().begin(), settle.unused().end()},
          .written = {settle.written().begin(), settle.written().end()},
          .weights = {settle.weights().begin(), settle.weights().end()},
          .rates = {settle.rates().begin(), settle.rates().end()},
          .overflow = settle.overflow(),
          .cursors = {settle.cursors().begin(), settle.cursors().end()},
          .rows = settle.rows(),
          .tables = std::move(tables)};
}

v1::Order::Settle Describe(const Contribution& contribution) {
  v1::Order::Settle settle;
  settle.set_round(contribution.round);
  settle.set_first(contribution.first);
  settle.set_count(contribution.count);
  settle.set_version(contribution.version);
  settle.mutable_unused()->Assign(contribution.unused.begin(), contribution.unused.end());
  settle.mutable_written()->Assign(contribution.written.begin(), contribution.written.end());
  settle.mutable_weights()->Assign(contribution.weights.begin(), contribution.weights.end());
  settle.mutable_rates()->Assign(contribution.rates.begin(), contribution.rates.end());
  settle.set_overflow(contribution.overflow);
  settle.mutable_cursors()->Assign(contribution.cursors.begin(), contribution.cursors.end());
  settle.set_rows(contribution.rows);
  return settle;
}

uint64_t HashContribution(const v1::Graph& graph, const v1::Shard& range, const HostBuffer& values,
                          const RowSet& tables) {
  const auto within = [&](int64_t element) {
    return std::clamp(element, range.begin(), range.end()) - range.begin();
  };
  uint64_t hash = range.index();
  for (const v1::Parameter& tensor : graph.parameters()) {
    if (tensor.frozen()) continue;
    const int64_t end = tensor.offset() + static_cast<int64_t>(StoredCount(tensor));
    hash = HashFloats(values.Slice(within(tensor.offset()), within(end)).span(), hash);
  }
  for (const auto& [table, rows] : tables) {
    hash = XXH3_64bits_withSeed(rows.ids.data(), rows.ids.size() * sizeof(RowId), hash + table);
    hash = HashFloats(rows.values.span(), hash);
  }
  return hash;
}

}  // namespace accrual

#include "common/tensor/rows.h"

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/base/denormals.h"

namespace accrual {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The processor does not fetch ahead across the stride of a wide layer.
constexpr size_t kRowsAhead = 16;

// Those of SplitMix64's last step.
constexpr uint64_t kFirstFactor = 0xbf58476d1ce4e5b9;
constexpr uint64_t kSecondFactor = 0x94d049bb133111eb;

// Modulo 2^64, by Newton's method, which doubles the correct bits in each step.
constexpr uint64_t InverseOf(uint64_t odd) {
  uint64_t inverse = odd;
  for (int step = 0; step < 5; ++step) inverse *= 2 - odd * inverse;
  return inverse;
}

// Undoes z ^= z >> shift, for a shift of at least 22.
constexpr uint64_t Unshift(uint64_t z, int shift) { return z ^ (z >> shift) ^ (z >> (2 * shift)); }

void AddRow(const float* left, const float* right, float* sum, size_t width) {
  const hn::CappedTag<float, 4> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= width; i += hn::Lanes(d))
    hn::StoreU(hn::LoadU(d, left + i) + hn::LoadU(d, right + i), d, sum + i);
  for (; i < width; ++i) sum[i] = left[i] + right[i];
}

RowList Merge(const RowList& left, const RowList& right) {
  if (left.ids.empty() || right.ids.empty()) return left.ids.empty() ? right : left;
  const size_t width = left.values.size() / left.ids.size();
  RowList sum{{}, HostBuffer::Allocate(left.values.size() + right.values.size())};
  sum.ids.reserve(left.ids.size() + right.ids.size());
  float* out = sum.values.data();
  for (size_t l = 0, r = 0; l < left.ids.size() || r < right.ids.size(); out += width) {
    const bool from_left =
        r == right.ids.size() || (l < left.ids.size() && left.ids[l] <= right.ids[r]);
    const bool from_right = !from_left || (r < right.ids.size() && left.ids[l] == right.ids[r]);
    const float* first = left.values.data() + l * width;
    const float* second = right.values.data() + r * width;
    if (from_left && from_right) {
      AddRow(first, second, out, width);
    } else {
      CopyRow(from_left ? first : second, width, out);
    }
    sum.ids.push_back(from_left ? left.ids[l] : right.ids[r]);
    l += from_left ? 1 : 0;
    r += from_right ? 1 : 0;
  }
  sum.values = sum.values.Slice(0, sum.ids.size() * width);
  return sum;
}

}  // namespace

RowId IdOfKey(int64_t key) {
  auto z = static_cast<uint64_t>(key);
  z = (z ^ (z >> 30)) * kFirstFactor;
  z = (z ^ (z >> 27)) * kSecondFactor;
  return z ^ (z >> 31);
}

int64_t KeyOfId(RowId id) {
  constexpr uint64_t kFirstInverse = InverseOf(kFirstFactor);
  constexpr uint64_t kSecondInverse = InverseOf(kSecondFactor);
  const uint64_t z = Unshift(Unshift(id, 31) * kSecondInverse, 27) * kFirstInverse;
  return static_cast<int64_t>(Unshift(z, 30));
}

std::span<const RowId> Buckets::Within(std::span<const RowId> ids) const {
  return {std::ranges::lower_bound(ids, begin, {}, BucketOf),
          std::ranges::lower_bound(ids, end, {}, BucketOf)};
}

void AppendIds(std::string_view bytes, std::vector<RowId>& ids) {
  const size_t count = bytes.size() / sizeof(RowId);
  ids.resize(ids.size() + count);
  bytes.copy(reinterpret_cast<char*>(std::span(ids).last(count).data()), count * sizeof(RowId));
}

void AddRows(RowSet& sum, const RowSet& term) {
  const ScopedFlushDenormals flush;  // Workers and servers must get the same bits.
  for (const auto& [table, rows] : term) sum[table] = Merge(sum[table], rows);
}

Lookup::Lookup(std::span<const int64_t> keys) : places_(keys.size()) {
  // Ids are spread evenly, so their top bits sort them all but within bins of about one key.
  const int shift = 64 - std::bit_width(keys.size() | 1);
  std::vector<uint32_t> ends((size_t{1} << (64 - shift)) + 1);
  for (const int64_t key : keys) ++ends[(IdOfKey(key) >> shift) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<std::pair<RowId, uint32_t>> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    const RowId id = IdOfKey(keys[i]);
    sorted[ends[id >> shift]++] = {id, static_cast<uint32_t>(i)};
  }
  const auto id_of = [](const std::pair<RowId, uint32_t>& entry) { return entry.first; };
  for (size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i - 1].first <= sorted[i].first) continue;
    const size_t bin = sorted[i].first >> shift;
    std::ranges::sort(sorted.begin() + (bin == 0 ? 0 : ends[bin - 1]), sorted.begin() + ends[bin],
                      {}, id_of);
  }
  ids_.reserve(keys.size());
  for (const auto& [id, index] : sorted) {
    if (ids_.empty() || ids_.back() != id) ids_.push_back(id);
    places_[index] = static_cast<uint32_t>(ids_.size() - 1);
  }
}

void Lookup::Spread(const v1::Table& table, const float* rows, float* out, size_t stride) const {
  const size_t dim = table.dim();
  for (size_t i = 0; i < places_.size(); ++i) {
    if (i + kRowsAhead < places_.size()) __builtin_prefetch(out + (i + kRowsAhead) * stride, 1);
    CopyRow(rows + places_[i] * dim, dim, out + i * stride);
  }
}

RowList Lookup::Collect(const v1::Table& table, const float* gradients, size_t stride,
                        float factor) const {
  const size_t dim = table.dim();
  const size_t width = GradientWidth(table);
  RowList rows{ids_, HostBuffer::Filled(ids_.size() * width, 0)};
  for (size_t i = 0; i < places_.size(); ++i) {
    if (i + kRowsAhead < places_.size()) __builtin_prefetch(gradients + (i + kRowsAhead) * stride);
    float* sum = rows.values.data() + places_[i] * width;
    AddRow(sum, gradients + i * stride, sum, dim);
    if (width > dim) sum[dim] += 1;
  }
  // Without counts, all rows are one stretch.
  const size_t stretch = width > dim ? dim : rows.values.size();
  for (size_t begin = 0; begin < rows.values.size(); begin += stretch + width - dim) {
    for (float& value : rows.values.span().subspan(begin, stretch)) value *= factor;
  }
  return rows;
}

}  // namespace accrual

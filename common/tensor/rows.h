// The ids of a table's rows, and lists of rows as they travel between workers and servers.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "common/tensor/host_buffer.h"
#include "proto/graph.pb.h"

namespace accrual {

// A key with its bits mixed, one to one, so that ids are spread evenly whatever the keys are.
// Checkpoints hold ids, so the mixing must never change.
using RowId = uint64_t;

RowId IdOfKey(int64_t key);
int64_t KeyOfId(RowId id);

inline constexpr int kBuckets = 4096;

constexpr int BucketOf(RowId id) { return static_cast<int>(id >> 52); }

// The buckets [begin, end).
struct Buckets {
  int begin = 0;
  int end = kBuckets;

  // One of `count` consecutive parts, as a shard has one of the whole.
  constexpr Buckets Part(int index, int count) const {
    return {begin + index * (end - begin) / count, begin + (index + 1) * (end - begin) / count};
  }
  constexpr bool Holds(RowId id) const { return BucketOf(id) >= begin && BucketOf(id) < end; }
  constexpr bool Overlaps(Buckets other) const { return begin < other.end && other.begin < end; }
  // Those of the ascending `ids` that it holds.
  std::span<const RowId> Within(std::span<const RowId> ids) const;
};

struct RowList {
  std::vector<RowId> ids;  // Ascending.
  HostBuffer values = {};  // Row by row.
};

// The most that one message holds of rows.
inline constexpr size_t kMaxRowMessageBytes = size_t{2} << 20;

// From their bytes in a message.
void AppendIds(std::string_view bytes, std::vector<RowId>& ids);

// By index into Graph.tables.
using RowSet = std::map<int, RowList>;

// The floats in a row's gradient. Under min_count, a last one counts the key's occurrences.
inline size_t GradientWidth(const v1::Table& table) {
  return table.dim() + (table.settings().min_count() > 1 ? 1 : 0);
}

// For a short row, a call of memmove costs more than the copy.
inline void CopyRow(const float* from, size_t width, float* to) {
  constexpr size_t kBlock = 8;
  size_t i = 0;
  for (; i + kBlock <= width; i += kBlock) std::memcpy(to + i, from + i, kBlock * sizeof(float));
  for (; i < width; ++i) to[i] = from[i];
}

// The step of the sum tree for rows. A row that only one side has keeps its bits.
void AddRows(RowSet& sum, const RowSet& term);

// The keys that one assignment looks up in one table, with repeats, in the order of the examples.
// In both of its arrays, a key's row begins `stride` floats after the one before.
class Lookup {
 public:
  explicit Lookup(std::span<const int64_t> keys);

  // Of the distinct keys.
  const std::vector<RowId>& ids() const { return ids_; }

  // Writes each key's row to `out`, from `rows`, which has one for each of ids().
  void Spread(const v1::Table& table, const float* rows, float* out, size_t stride) const;
  // Adds each distinct key's gradients in order, and multiplies the sums by `factor`.
  RowList Collect(const v1::Table& table, const float* gradients, size_t stride,
                  float factor) const;

 private:
  std::vector<RowId> ids_;
  std::vector<uint32_t> places_;  // For each key, an index into ids_.
};

}  // namespace accrual

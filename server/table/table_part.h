#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/status.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/row_math.h"
#include "proto/shard.pb.h"
#include "server/table/row_map.h"

namespace accrual {

// One table's rows in a range of buckets, with its rules for admission and eviction. One thread
// works on it at a time. `round` is always the number of rounds that the tables include.
//
// A row is evicted by the round that is stored with it, whenever its memory is freed. So nothing
// that can be read depends on when that happens, and a checkpoint need not list what is gone.
class TablePart {
 public:
  // The references must outlive it. `seed` decides the table's first values.
  TablePart(const v1::Table& table, int index, uint64_t seed, Buckets buckets, Arena& arena);

  Buckets buckets() const { return buckets_; }
  std::array<RowMap*, 2> maps() { return {&rows_, &counts_}; }
  void AddStats(v1::TableStats::Table& stats) const;

  // Until it is called without a round, `pinned` reads see the rows as they are now.
  void Pin(std::optional<uint32_t> round);
  // Writes `dim` floats for each id.
  void Read(std::span<const RowId> ids, uint32_t round, bool training, bool pinned, float* out);
  // Returns whether the rows are still finite.
  bool Update(std::span<const RowId> ids, const float* gradients, const RowStep& step,
              uint32_t round);
  // Frees the memory of all evicted rows. Update does that little by little.
  void Sweep(uint32_t round);

  // Appends the rows in `wanted`: their values, as pinned if they are,
  void CopyValues(Buckets wanted, uint32_t round, RowBlocks& blocks) const;
  // or all that another layout needs to go on from them.
  void CopyState(Buckets wanted, uint32_t round, RowBlocks& blocks) const;
  // Takes the block's records that lie in its buckets, in place of any that it has. They may be
  // from a run with other settings.
  absl::Status Load(const RowBlock& block, uint32_t round);

 private:
  using Place = RowMap::Place;

  // Null if it is absent or evicted.
  const float* Living(const RowMap& map, Place place, uint32_t round) const;
  const float* PinnedOr(RowId id, const float* current) const;
  void KeepPinned(RowId id, Place place);
  void FirstValues(RowId id, float* values) const;
  void ResetState(float* row) const;
  // Each gives the record the round in which it is evicted.
  float* Write(RowMap& map, RowId id, Place place, uint32_t evicted_at) const;
  bool Admits(RowId id, float occurrences, uint32_t round);
  uint32_t EvictedAt(uint32_t touched_in) const;
  void SweepSome(RowMap& map, Place& next, size_t count, uint32_t round);

  const v1::Table& table_;
  const size_t dim_;
  const bool evicts_;
  const uint64_t seed_;
  const Buckets buckets_;
  RowMap rows_;
  RowMap counts_;
  std::array<Place, 2> next_swept_ = {};
  std::optional<uint32_t> pinned_round_;
  // The pinned values of the rows that have changed since; empty if there were none.
  absl::flat_hash_map<RowId, std::vector<float>> pinned_values_;
  int64_t hits_ = 0;
  int64_t misses_ = 0;
};

}  // namespace accrual

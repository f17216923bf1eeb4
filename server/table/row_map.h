#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/functional/function_ref.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "server/checkpoint/row_file.h"
#include "server/table/arena.h"

namespace accrual {

// Maps ids to records of floats, which never move, and can save them as they were at one moment
// while they go on changing. Only its const methods may run at once.
//
// A record lies beside its id, and the hash set holds only its 4-byte place. So an entry costs 14
// to 20 bytes beyond its floats.
class RowMap {
 public:
  using Place = uint32_t;
  static constexpr Place kAbsent = UINT32_MAX;
  // How many lookups overlap their waits for memory.
  static constexpr size_t kGroup = 32;

  // `header` is that of the blocks that it saves. `arena` must outlive it.
  RowMap(const RowBlock::Header& header, Arena& arena);
  RowMap(const RowMap&) = delete;
  RowMap& operator=(const RowMap&) = delete;

  const RowBlock::Header& header() const { return header_; }
  size_t size() const { return index_.size(); }
  size_t bytes() const;
  // All places are below this.
  Place places() const { return places_; }
  bool Holds(Place place) const { return Test(held_, place); }

  Place Find(RowId id) const;
  // For at most kGroup ids, of whose records so many `floats` are about to be read.
  void Find(std::span<const RowId> ids, size_t floats, Place* places) const;
  RowId id(Place place) const {
    RowId id = 0;
    std::memcpy(&id, RecordAt(place), sizeof(id));
    return id;
  }
  const float* floats(Place place) const { return RecordAt(place) + kIdFloats; }

  // The id must be absent. Its floats are undefined.
  Place Insert(RowId id);
  // The only way to write to a record.
  float* Change(Place place);
  void Erase(Place place);

  // A save holds the records as they are at BeginSave: all of them, or those that have changed
  // since the last save that succeeded. A record is copied out before its next change, or by
  // TakeUnsaved, whichever comes first.
  size_t ChangedCount() const;
  void ForgetChanges();
  void BeginSave(bool all);
  // These two append blocks and return their bytes: of the records that changes have copied out,
  // and of about `bytes` of the others. The second returns 0 only if none is left.
  size_t TakeCopied(RowBlocks& blocks) { return copied_.MoveTo(blocks); }
  size_t TakeUnsaved(size_t bytes, RowBlocks& blocks);
  void EndSave(bool succeeded);

 private:
  using Bits = std::vector<uint64_t>;  // By place.
  static constexpr size_t kIdFloats = sizeof(RowId) / sizeof(float);

  // Equals whatever the set compares it with first, so that a lookup reads no record. The set
  // compares only entries that share some bits of the hash, so that is nearly always the right one.
  struct Guess {
    RowId id;
  };
  struct Hash {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): Abseil's name.
    size_t operator()(RowId id) const { return absl::HashOf(id); }
    size_t operator()(Guess guess) const { return absl::HashOf(guess.id); }
    size_t operator()(Place place) const { return absl::HashOf(map->id(place)); }
    const RowMap* map;
  };
  struct Equal {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): Abseil's name.
    bool operator()(Place place, RowId id) const { return map->id(place) == id; }
    bool operator()(Place, Guess) const { return true; }
    bool operator()(Place left, Place right) const { return left == right; }
    const RowMap* map;
  };

  static uint64_t BitOf(Place place) { return uint64_t{1} << (place % 64); }
  static bool Test(const Bits& bits, Place place) {
    return place / 64 < bits.size() && (bits[place / 64] & BitOf(place)) != 0;
  }
  float* RecordAt(Place place) const {
    return chunks_[place >> chunk_bits_] + (place & ((1U << chunk_bits_) - 1)) * stride_;
  }
  void CopyOutIfUnsaved(Place place);

  const RowBlock::Header header_;
  const size_t stride_;
  const int chunk_bits_;
  Arena& arena_;
  std::vector<float*> chunks_;
  Place places_ = 0;
  std::vector<Place> free_;
  absl::flat_hash_set<Place, Hash, Equal> index_;
  Bits held_;
  Bits changed_;
  // These four are about the save under way.
  Bits changed_before_;
  Bits unsaved_;
  size_t next_unsaved_ = 0;  // An index into unsaved_.
  RowBlockBuilder copied_;
};

}  // namespace accrual

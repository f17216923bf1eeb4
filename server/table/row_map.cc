#include "server/table/row_map.h"

#include <algorithm>
#include <bit>
#include <new>

namespace accrual {
namespace {

// Small, since a table has many maps, each with a chunk that is partly empty.
constexpr size_t kChunkFloats = 4096;
constexpr size_t kCacheLineFloats = 16;
// The processor fetches the rest of a longer record by itself.
constexpr size_t kMaxFetchedFloats = 64;

}  // namespace

RowMap::RowMap(const RowBlock::Header& header, Arena& arena)
    : header_(header),
      stride_(kIdFloats + header.floats),
      chunk_bits_(std::countr_zero(std::bit_floor(std::max<size_t>(kChunkFloats / stride_, 1)))),
      arena_(arena),
      index_(0, Hash{this}, Equal{this}),
      copied_(header) {}

size_t RowMap::bytes() const {
  return chunks_.size() * ((stride_ << chunk_bits_) * sizeof(float) + sizeof(float*)) +
         index_.capacity() * (sizeof(Place) + 1) + free_.capacity() * sizeof(Place) +
         (held_.capacity() + changed_.capacity()) * sizeof(uint64_t);
}

RowMap::Place RowMap::Find(RowId id) const {
  const auto found = index_.find(id);
  return found == index_.end() ? kAbsent : *found;
}

// A lookup reads the set and then the record, both rarely in a cache.
void RowMap::Find(std::span<const RowId> ids, size_t floats, Place* places) const {
  for (const RowId id : ids) index_.prefetch(id);
  const size_t fetched = std::min(kIdFloats + floats, kMaxFetchedFloats);
  for (size_t i = 0; i < ids.size(); ++i) {
    const auto found = index_.find(Guess{ids[i]});
    places[i] = found == index_.end() ? kAbsent : *found;
  }
  for (const Place place : std::span(places, ids.size())) {
    if (place == kAbsent) continue;
    const float* record = RecordAt(place);
    for (size_t i = 0; i < fetched; i += kCacheLineFloats) __builtin_prefetch(record + i);
    __builtin_prefetch(record + fetched - 1);
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    if (places[i] != kAbsent && id(places[i]) != ids[i]) places[i] = Find(ids[i]);
  }
}

RowMap::Place RowMap::Insert(RowId id) {
  if (free_.empty()) {
    if (places_ == kAbsent) throw std::bad_alloc();
    if (places_ >> chunk_bits_ == chunks_.size())
      chunks_.push_back(arena_.Allocate(stride_ << chunk_bits_));
    free_.push_back(places_++);
    held_.resize((size_t{places_} + 63) / 64);
    changed_.resize(held_.size());
  }
  const Place place = free_.back();
  free_.pop_back();
  std::memcpy(RecordAt(place), &id, sizeof(id));
  index_.insert(place);
  held_[place / 64] |= BitOf(place);
  return place;
}

float* RowMap::Change(Place place) {
  CopyOutIfUnsaved(place);
  changed_[place / 64] |= BitOf(place);
  return RecordAt(place) + kIdFloats;
}

void RowMap::Erase(Place place) {
  CopyOutIfUnsaved(place);
  index_.erase(place);
  held_[place / 64] &= ~BitOf(place);
  changed_[place / 64] &= ~BitOf(place);
  free_.push_back(place);
}

void RowMap::CopyOutIfUnsaved(Place place) {
  if (!Test(unsaved_, place)) return;
  unsaved_[place / 64] &= ~BitOf(place);
  copied_.Add(id(place), floats(place));
}

size_t RowMap::ChangedCount() const {
  size_t count = 0;
  for (const uint64_t word : changed_) count += std::popcount(word);
  return count;
}

void RowMap::ForgetChanges() { std::ranges::fill(changed_, 0); }

void RowMap::BeginSave(bool all) {
  unsaved_ = all ? held_ : changed_;
  next_unsaved_ = 0;
  changed_before_ = changed_;
  ForgetChanges();
}

size_t RowMap::TakeUnsaved(size_t bytes, RowBlocks& blocks) {
  for (size_t taken = 0; next_unsaved_ < unsaved_.size() && taken < bytes;) {
    const uint64_t word = unsaved_[next_unsaved_];
    if (word == 0) {
      ++next_unsaved_;
      continue;
    }
    CopyOutIfUnsaved(static_cast<Place>(next_unsaved_ * 64 + std::countr_zero(word)));
    taken += stride_ * sizeof(float);
  }
  return TakeCopied(blocks);
}

void RowMap::EndSave(bool succeeded) {
  for (size_t i = 0; !succeeded && i < changed_before_.size(); ++i) {
    changed_[i] |= changed_before_[i] & held_[i];
  }
  changed_before_ = Bits();
  unsaved_ = Bits();
  copied_ = RowBlockBuilder(header_);
}

}  // namespace accrual

#include "server/schedule/partition.h"

#include <algorithm>
#include <bit>

#include "common/base/random.h"

namespace accrual {
namespace {

// Where a keyed permutation of [0, count) sends `index`. A Feistel network, repeated until it
// lands in range, lets a slot find its rows without computing everybody else's.
uint64_t Permute(uint64_t key, uint64_t count, uint64_t index) {
  const int half = std::max(4, (static_cast<int>(std::bit_width(count - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < 6; ++round) {
      left = std::exchange(right, left ^ (RandomBits(key, round << 32 | right) & mask));
    }
    index = left << half | right;
  } while (index >= count);
  return index;
}

// std::shuffle differs between standard libraries.
void Shuffle(uint64_t key, std::vector<uint32_t>& rows) {
  for (size_t i = rows.size(); i > 1; --i) std::swap(rows[i - 1], rows[RandomBits(key, i) % i]);
}

}  // namespace

Partition::Partition(const v1::Job& job, int64_t rows)
    : scheme_(job.data().partition()),
      shuffle_(job.data().shuffle()),
      seed_(job.seed()),
      rows_(rows),
      slots_(job.training().slots()),
      whole_batch_(job.data().drop_last() ? job.training().batch_size() : 0) {}

int64_t Partition::SizeOf(int slot) const {
  return whole_batch_ > 0 ? DealtTo(slots_ - 1) / whole_batch_ * whole_batch_ : DealtTo(slot);
}

int64_t Partition::DealtTo(int slot) const {
  if (scheme_ == v1::Data::OVERLAP_RESHUFFLE) return rows_;
  return rows_ / slots_ + (slot < rows_ % slots_ ? 1 : 0);
}

std::vector<uint32_t> Partition::RowsOf(int64_t epoch, int slot) const {
  std::vector<uint32_t> rows(DealtTo(slot));
  const int64_t start = slot * (rows_ / slots_) + std::min<int64_t>(slot, rows_ % slots_);
  const uint64_t key = StreamKey(seed_, Stream::kDeal, epoch);
  for (size_t i = 0; i < rows.size(); ++i) {
    switch (scheme_) {
      case v1::Data::DISJOINT_RANDOM:
        rows[i] = Permute(key, rows_, start + i);
        break;
      case v1::Data::DISJOINT_CONTIGUOUS:
        rows[i] = start + i;
        break;
      case v1::Data::DISJOINT_ROUND_ROBIN:
        rows[i] = slot + i * slots_;
        break;
      case v1::Data::OVERLAP_RESHUFFLE:
        rows[i] = i;
        break;
    }
  }
  if (shuffle_) {
    Shuffle(StreamKey(seed_, Stream::kShuffle, epoch, slot), rows);
  } else if (scheme_ == v1::Data::DISJOINT_RANDOM) {
    std::ranges::sort(rows);
  } else if (scheme_ == v1::Data::OVERLAP_RESHUFFLE) {
    // Slots in one order would all compute the same gradient.
    std::ranges::rotate(rows, rows.begin() + start % rows_);
  }
  rows.resize(SizeOf(slot));
  return rows;
}

}  // namespace accrual

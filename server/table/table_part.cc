#include "server/table/table_part.h"

#include <algorithm>
#include <cstring>

#include "common/base/random.h"

namespace accrual {
namespace {

using Kind = RowBlock::Kind;

RowBlock::Header HeaderOf(const v1::Table& table, int index, Buckets buckets, Kind kind) {
  const v1::RowOptimizer::Type rule = table.settings().optimizer().type();
  const bool expires = table.settings().has_evict_after_rounds();
  const size_t floats = kind == Kind::kCount ? 1 : table.dim() + RowStateSize(rule, table.dim());
  return {.table = static_cast<uint32_t>(index),
          .floats = static_cast<uint32_t>(floats + (expires ? 1 : 0)),
          .begin = static_cast<uint16_t>(buckets.begin),
          .end = static_cast<uint16_t>(buckets.end),
          .kind = kind,
          .rule = static_cast<uint8_t>(rule),
          .expires = static_cast<uint8_t>(expires)};
}

uint32_t StoredRound(const void* floats, const RowBlock::Header& header) {
  uint32_t round = 0;
  std::memcpy(&round, static_cast<const char*>(floats) + (header.floats - 1) * sizeof(float),
              sizeof(round));
  return round;
}

}  // namespace

TablePart::TablePart(const v1::Table& table, int index, uint64_t seed, Buckets buckets,
                     Arena& arena)
    : table_(table),
      dim_(table.dim()),
      evicts_(table.settings().has_evict_after_rounds()),
      seed_(seed),
      buckets_(buckets),
      rows_(HeaderOf(table, index, buckets, Kind::kValuesAndState), arena),
      counts_(HeaderOf(table, index, buckets, Kind::kCount), arena) {}

void TablePart::AddStats(v1::TableStats::Table& stats) const {
  stats.set_rows(stats.rows() + std::ssize(rows_));
  stats.set_counters(stats.counters() + std::ssize(counts_));
  stats.set_bytes(stats.bytes() + static_cast<int64_t>(rows_.bytes() + counts_.bytes()));
  stats.set_hits(stats.hits() + hits_);
  stats.set_misses(stats.misses() + misses_);
}

const float* TablePart::Living(const RowMap& map, Place place, uint32_t round) const {
  if (place == RowMap::kAbsent) return nullptr;
  const float* floats = map.floats(place);
  return evicts_ && StoredRound(floats, map.header()) <= round ? nullptr : floats;
}

uint32_t TablePart::EvictedAt(uint32_t touched_in) const {
  return static_cast<uint32_t>(std::min<uint64_t>(
      uint64_t{touched_in} + 1 + table_.settings().evict_after_rounds(), UINT32_MAX));
}

void TablePart::Pin(std::optional<uint32_t> round) {
  pinned_round_ = round;
  pinned_values_ = {};
}

const float* TablePart::PinnedOr(RowId id, const float* current) const {
  const auto kept = pinned_values_.find(id);
  if (kept == pinned_values_.end()) return current;
  return kept->second.empty() ? nullptr : kept->second.data();
}

void TablePart::KeepPinned(RowId id, Place place) {
  if (!pinned_round_) return;
  const float* values = Living(rows_, place, *pinned_round_);
  pinned_values_.try_emplace(id, values, values == nullptr ? nullptr : values + dim_);
}

void TablePart::FirstValues(RowId id, float* values) const {
  const uint64_t key = RandomBits(seed_, id);
  const float bound = table_.init();
  for (size_t i = 0; i < dim_; ++i) values[i] = (2 * RandomUniform(key, i) - 1) * bound;
}

void TablePart::ResetState(float* row) const {
  const v1::RowOptimizer& rule = table_.settings().optimizer();
  std::fill_n(row + dim_, RowStateSize(rule.type(), dim_),
              static_cast<float>(rule.initial_accumulator_value()));
}

void TablePart::Read(std::span<const RowId> ids, uint32_t round, bool training, bool pinned,
                     float* out) {
  if (pinned) round = pinned_round_.value_or(round);
  const bool admits_at_once = training && table_.settings().min_count() <= 1;
  std::array<Place, RowMap::kGroup> places{};
  for (size_t i = 0; i < ids.size(); ++i, out += dim_) {
    if (i % places.size() == 0)
      rows_.Find(ids.subspan(i, std::min(places.size(), ids.size() - i)), dim_, places.data());
    const float* values = Living(rows_, places[i % places.size()], round);
    if (pinned) values = PinnedOr(ids[i], values);
    ++(values != nullptr ? hits_ : misses_);
    if (values != nullptr) {
      CopyRow(values, dim_, out);
    } else if (admits_at_once) {
      FirstValues(ids[i], out);
    } else {
      std::fill_n(out, dim_, 0);
    }
  }
}

float* TablePart::Write(RowMap& map, RowId id, Place place, uint32_t evicted_at) const {
  float* floats = map.Change(place == RowMap::kAbsent ? map.Insert(id) : place);
  if (evicts_) std::memcpy(floats + map.header().floats - 1, &evicted_at, sizeof(evicted_at));
  return floats;
}

// Counts the occurrences of a key that has no row.
bool TablePart::Admits(RowId id, float occurrences, uint32_t round) {
  const Place place = counts_.Find(id);
  if (const float* before = Living(counts_, place, round)) occurrences += *before;
  if (occurrences < static_cast<float>(table_.settings().min_count())) {
    *Write(counts_, id, place, EvictedAt(round)) = occurrences;
    return false;
  }
  if (place != RowMap::kAbsent) counts_.Erase(place);
  return true;
}

bool TablePart::Update(std::span<const RowId> ids, const float* gradients, const RowStep& step,
                       uint32_t round) {
  const size_t width = GradientWidth(table_);
  const bool counts = width > dim_;
  const uint32_t evicted_at = EvictedAt(round);
  bool finite = true;
  std::array<Place, RowMap::kGroup> places{};
  std::array<RowOperands, RowMap::kGroup> operands{};
  for (size_t first = 0; first < ids.size(); first += places.size()) {
    const auto group = ids.subspan(first, std::min(places.size(), ids.size() - first));
    rows_.Find(group, rows_.header().floats, places.data());
    size_t stepped = 0;
    for (size_t i = 0; i < group.size(); ++i) {
      const float* gradient = gradients + (first + i) * width;
      const bool is_new = Living(rows_, places[i], round) == nullptr;
      if (is_new && counts && !Admits(group[i], gradient[dim_], round)) continue;
      KeepPinned(group[i], places[i]);
      float* row = Write(rows_, group[i], places[i], evicted_at);
      if (is_new) {
        FirstValues(group[i], row);
        ResetState(row);
      }
      // The gradient of a row that was just admitted is that of zeros, and not of its values.
      if (!is_new || !counts) operands[stepped++] = {row, gradient};
    }
    finite &= UpdateRows(step, dim_, std::span(operands).first(stepped));
  }
  // Twice through in a row's lifetime.
  for (size_t i = 0; evicts_ && i < next_swept_.size(); ++i) {
    RowMap& map = *maps()[i];
    SweepSome(map, next_swept_[i],
              1 + 2 * size_t{map.places()} / table_.settings().evict_after_rounds(), round);
  }
  return finite;
}

void TablePart::SweepSome(RowMap& map, Place& next, size_t count, uint32_t round) {
  round = pinned_round_.value_or(round);
  for (count = std::min<size_t>(count, map.places()); count > 0; --count) {
    if (map.Holds(next) && Living(map, next, round) == nullptr) map.Erase(next);
    if (++next == map.places()) next = 0;
  }
}

void TablePart::Sweep(uint32_t round) {
  for (size_t i = 0; evicts_ && i < next_swept_.size(); ++i) {
    SweepSome(*maps()[i], next_swept_[i], SIZE_MAX, round);
  }
}

void TablePart::CopyValues(Buckets wanted, uint32_t round, RowBlocks& blocks) const {
  RowBlockBuilder builder({.table = rows_.header().table, .floats = static_cast<uint32_t>(dim_)});
  for (Place place = 0; place < rows_.places(); ++place) {
    const RowId id = rows_.id(place);
    if (!wanted.Holds(id) || !rows_.Holds(place)) continue;
    const float* values = PinnedOr(id, Living(rows_, place, pinned_round_.value_or(round)));
    if (values != nullptr) builder.Add(id, values);
  }
  builder.MoveTo(blocks);
}

void TablePart::CopyState(Buckets wanted, uint32_t round, RowBlocks& blocks) const {
  for (const RowMap* map : {&rows_, &counts_}) {
    RowBlock::Header header = map->header();
    header.adopted = 1;
    header.rounds = round;
    RowBlockBuilder builder(header);
    for (Place place = 0; place < map->places(); ++place) {
      if (map->Holds(place) && wanted.Holds(map->id(place)))
        builder.Add(map->id(place), map->floats(place));
    }
    builder.MoveTo(blocks);
  }
}

absl::Status TablePart::Load(const RowBlock& block, uint32_t round) {
  const RowBlock::Header& header = block.header;
  const bool is_count = header.kind == Kind::kCount;
  const size_t state = header.kind == Kind::kValuesAndState
                           ? RowStateSize(static_cast<v1::RowOptimizer::Type>(header.rule), dim_)
                           : 0;
  const size_t values = is_count ? 1 : dim_;
  if (header.floats != values + state + (header.expires != 0 ? 1 : 0))
    return absl::InternalError("a block of rows does not fit its table");
  if (is_count && table_.settings().min_count() <= 1) return absl::OkStatus();
  const bool keeps_state = state > 0 && header.rule == rows_.header().rule;
  const uint32_t then = header.adopted != 0 ? header.rounds : round;
  RowMap& map = is_count ? counts_ : rows_;
  for (size_t record = 0; record < header.records; ++record) {
    const RowId id = block.id(record);
    if (!buckets_.Holds(id)) continue;
    // It keeps the rounds that it has left, up to those of a row that was just touched.
    uint32_t left = EvictedAt(round) - round;
    if (header.expires != 0) {
      const uint32_t evicted_at = StoredRound(block.floats(record), header);
      // Any earlier record of this id was evicted no later.
      if (evicted_at <= then) continue;
      left = std::min(left, evicted_at - then);
    }
    float* floats = Write(map, id, map.Find(id), round + left);
    if (!is_count && !keeps_state) ResetState(floats);
    std::memcpy(floats, block.floats(record), (values + (keeps_state ? state : 0)) * sizeof(float));
    if (is_count || counts_.size() == 0) continue;
    if (const Place counted = counts_.Find(id); counted != RowMap::kAbsent) counts_.Erase(counted);
  }
  return absl::OkStatus();
}

}  // namespace accrual

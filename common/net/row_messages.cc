#include "common/net/row_messages.h"

#include <algorithm>
#include <cstring>

namespace accrual {
namespace {

// At most what a slice adds to its message, beyond its ids and values.
constexpr size_t kSliceBytes = 32;

}  // namespace

absl::Cord CordOf(const HostBuffer& values) {
  return absl::MakeCordFromExternal(values.bytes(), [keep_alive = values] {});
}

void TakeFloats(absl::Cord::CharIterator& bytes, std::span<float> out) {
  for (std::span<std::byte> rest = std::as_writable_bytes(out); !rest.empty();) {
    const std::string_view chunk = absl::Cord::ChunkRemaining(bytes).substr(0, rest.size());
    std::memcpy(rest.data(), chunk.data(), chunk.size());
    rest = rest.subspan(chunk.size());
    absl::Cord::Advance(&bytes, chunk.size());
  }
}

v1::Rows RowSlice::ToMessage(bool with_values) const {
  v1::Rows message;
  message.set_table(table);
  message.set_ids(std::string_view(reinterpret_cast<const char*>(ids.data()), ids.size_bytes()));
  if (with_values) message.set_values(CordOf(values));
  return message;
}

void ForEachRowMessage(const RowSet& rows, Buckets buckets,
                       absl::FunctionRef<void(const std::vector<RowSlice>&)> visit) {
  std::vector<RowSlice> slices;
  size_t room = kMaxRowMessageBytes;
  for (const auto& [table, list] : rows) {
    const size_t width = list.values.size() / std::max<size_t>(list.ids.size(), 1);
    const size_t row_bytes = sizeof(RowId) + width * sizeof(float);
    std::span<const RowId> rest = buckets.Within(list.ids);
    do {
      if (room < kSliceBytes + row_bytes) {
        visit(std::exchange(slices, {}));
        room = kMaxRowMessageBytes;
      }
      const size_t count = std::min(rest.size(), (room - kSliceBytes) / row_bytes);
      const size_t first = rest.data() - list.ids.data();
      slices.push_back(
          {table, rest.first(count), list.values.Slice(first * width, (first + count) * width)});
      room -= kSliceBytes + count * row_bytes;
      rest = rest.subspan(count);
    } while (!rest.empty());
  }
  if (!slices.empty()) visit(slices);
}

HostBuffer RowBuffers::Acquire(size_t floats) {
  constexpr size_t kLeastShare = 64;
  const bool suits = floats <= pool_.size() && floats >= pool_.size() / kLeastShare;
  return suits ? pool_.Acquire().Slice(0, floats) : HostBuffer::Allocate(floats);
}

absl::Status RowAssembler::Add(v1::Rows rows, HostBuffer& lent) {
  const auto count = static_cast<size_t>(rows.lent());
  if (rows.ids().size() % sizeof(RowId) != 0 || rows.values().size() % sizeof(float) != 0 ||
      count > lent.size() || (count > 0 && !rows.values().empty())) {
    return absl::FailedPreconditionError("its rows have the wrong size");
  }
  bytes_ += sizeof(rows) + rows.ids().size() + rows.values().size() + count * sizeof(float);
  if (bytes_ > kMaxBytes) {
    return absl::InvalidArgumentError(
        "its gradients of one server's rows exceed 2 GiB; use a smaller batch, or more servers");
  }
  const int table = rows.table();
  pieces_[table].emplace_back(std::move(rows), lent.Slice(0, count));
  lent = lent.Slice(count, lent.size());
  return absl::OkStatus();
}

RowSet RowAssembler::Take() {
  RowSet tables;
  for (const auto& [table, pieces] : std::exchange(pieces_, {})) {
    RowList& list = tables[table];
    size_t floats = 0;
    for (const auto& [piece, lent] : pieces) {
      AppendIds(piece.ids(), list.ids);
      floats += piece.values().size() / sizeof(float) + lent.size();
    }
    list.values = pieces.front().second;
    if (list.values.size() == floats) continue;
    list.values = HostBuffer::Allocate(floats);
    float* out = list.values.data();
    for (const auto& [piece, lent] : pieces) {
      absl::Cord::CharIterator bytes = piece.values().char_begin();
      const size_t sent = piece.values().size() / sizeof(float);
      TakeFloats(bytes, {out, sent});
      out = std::ranges::copy(lent.span(), out + sent).out;
    }
  }
  bytes_ = 0;
  return tables;
}

}  // namespace accrual

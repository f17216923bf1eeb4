#include "agent/task_rows.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr int64_t kFloatsInKey = sizeof(int64_t) / sizeof(float);

// The rows of `ids`, all of which are held.
HostBuffer Select(const RowList& held, const std::vector<RowId>& ids, size_t dim) {
  if (ids.size() == held.ids.size()) return held.values;
  HostBuffer rows = HostBuffer::Allocate(ids.size() * dim);
  auto place = held.ids.begin();
  for (size_t i = 0; i < ids.size(); ++i) {
    place = std::lower_bound(place, held.ids.end(), ids[i]);
    std::copy_n(held.values.data() + (place - held.ids.begin()) * dim, dim, rows.data() + i * dim);
  }
  return rows;
}

}  // namespace

absl::Status TaskRows::Read(const Parts& parts, const HostBuffer& scratch,
                            absl::FunctionRef<absl::Status(RowSet&)> pull) {
  RETURN_IF_ERROR(Check(parts, scratch));
  RowSet missing;
  for (const v1::KeyedRows& part : parts) {
    std::vector<RowId> ids;
    std::ranges::set_difference(LookupOf(part, scratch).ids(), held_[part.table()].ids,
                                std::back_inserter(ids));
    if (!ids.empty()) missing[part.table()].ids = std::move(ids);
  }
  if (!missing.empty()) RETURN_IF_ERROR(pull(missing));
  AddRows(held_, missing);  // No row is in both.
  for (const v1::KeyedRows& part : parts) {
    if (part.count() == 0) continue;
    const v1::Table& table = graph_.tables(part.table());
    const Lookup& lookup = latest_.at(part.table()).lookup;
    lookup.Spread(table, Select(held_[part.table()], lookup.ids(), table.dim()).data(),
                  scratch.data() + part.rows(), table.dim());
  }
  return absl::OkStatus();
}

absl::StatusOr<RowSet> TaskRows::Collect(const Parts& parts, const HostBuffer& scratch,
                                         float factor) {
  RETURN_IF_ERROR(Check(parts, scratch));
  RowSet gradients;
  for (const v1::KeyedRows& part : parts) {
    const v1::Table& table = graph_.tables(part.table());
    gradients[part.table()] =
        LookupOf(part, scratch).Collect(table, scratch.data() + part.rows(), table.dim(), factor);
  }
  return gradients;
}

absl::Status TaskRows::Check(const Parts& parts, const HostBuffer& scratch) const {
  const int64_t size = std::ssize(scratch.span());
  std::set<int> tables;
  for (const v1::KeyedRows& part : parts) {
    const auto fits = [&](int64_t offset, int64_t width) {
      return offset >= 0 && offset <= size && part.count() <= (size - offset) / width;
    };
    if (part.table() < 0 || part.table() >= graph_.tables_size() ||
        !tables.insert(part.table()).second || part.count() < 0 || part.count() > UINT32_MAX ||
        part.keys() % kFloatsInKey != 0 || !fits(part.keys(), kFloatsInKey) ||
        !fits(part.rows(), graph_.tables(part.table()).dim())) {
      return absl::InternalError("the script's rows do not fit its tables or their memory");
    }
  }
  return absl::OkStatus();
}

const Lookup& TaskRows::LookupOf(const v1::KeyedRows& part, const HostBuffer& scratch) {
  const std::span keys(reinterpret_cast<const int64_t*>(scratch.data() + part.keys()),
                       part.count());
  auto found = latest_.find(part.table());
  if (found == latest_.end() || !std::ranges::equal(found->second.keys, keys)) {
    found = latest_.insert_or_assign(part.table(), Sorted{{keys.begin(), keys.end()}, Lookup(keys)})
                .first;
  }
  return found->second.lookup;
}

}  // namespace accrual

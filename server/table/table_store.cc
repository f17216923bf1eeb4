#include "server/table/table_store.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "common/base/host.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "kernels/cpu/vector_math.h"

namespace accrual {
namespace {

// Fewer are done before another thread has woken.
constexpr size_t kRowsForThreads = 4096;

// By name, so that a table keeps its first values when the model gains another.
uint64_t SeedOf(const v1::Job& job, const v1::Table& table) {
  const auto hash = [](const std::string& text) { return XXH3_64bits(text.data(), text.size()); };
  return StreamKey(job.seed(), Stream::kRows, hash(table.name()), hash(table.column()));
}

std::vector<RowId> IdsOf(const v1::Rows& rows) {
  std::vector<RowId> ids;
  AppendIds(rows.ids(), ids);
  return ids;
}

}  // namespace

uint32_t RoundsOf(const v1::Job& job, int64_t version) {
  return static_cast<uint32_t>(version / (SumsRounds(job) ? 1 : job.training().slots()));
}

TableStore::TableStore(v1::Job job, v1::Graph graph, const Options& options)
    : job_(std::move(job)),
      graph_(std::move(graph)),
      buckets_(options.buckets),
      memory_(options.memory),
      version_(options.version) {
  for (int index = 0; index < graph_.tables_size(); ++index) {
    const v1::Table& table = graph_.tables(index);
    for (int part = 0; part < kParts; ++part) {
      parts_.emplace_back(table, index, SeedOf(job_, table), buckets_.Part(part, kParts), arena_);
      for (RowMap* map : parts_.back().maps()) maps_.push_back(map);
    }
  }
}

void TableStore::ForEachPart(size_t rows, absl::FunctionRef<void(size_t)> work) {
  if (rows < kRowsForThreads) {
    for (size_t part = 0; part < kParts; ++part) work(part);
    return;
  }
  if (!threads_) threads_.emplace(std::min(UsableCpus(), kParts));
  threads_->Run(kParts, work);
}

absl::Status TableStore::Load(const RowBlock& block) {
  if (std::cmp_greater_equal(block.header.table, graph_.tables_size()))
    return absl::InternalError("a block of rows belongs to no table");
  for (size_t index = 0; index < kParts; ++index) {
    TablePart& part = PartOf(static_cast<int>(block.header.table), index);
    if (part.buckets().Overlaps(block.buckets())) RETURN_IF_ERROR(part.Load(block, round()));
  }
  return CheckMemory();
}

v1::TableStats TableStore::Count() const {
  v1::TableStats stats;
  for (size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].AddStats(i % kParts == 0 ? *stats.add_tables() : *stats.mutable_tables()->rbegin());
  }
  return stats;
}

v1::TableStats TableStore::Stats(bool exact) {
  for (size_t i = 0; exact && i < parts_.size(); ++i) parts_[i].Sweep(round());
  v1::TableStats stats = Count();
  stats.set_exact(exact);
  return stats;
}

absl::Status TableStore::CheckMemory() const {
  size_t bytes = 0;
  for (const RowMap* map : maps_) bytes += map->bytes();
  if (bytes <= memory_) return absl::OkStatus();
  const v1::TableStats stats = Count();
  std::map<std::string, std::pair<int64_t, int64_t>> by_name;  // Bytes and rows.
  for (int i = 0; i < graph_.tables_size(); ++i) {
    by_name[graph_.tables(i).name()].first += stats.tables(i).bytes();
    by_name[graph_.tables(i).name()].second += stats.tables(i).rows();
  }
  const auto& [name, size] =
      *std::ranges::max_element(by_name, {}, [](const auto& entry) { return entry.second; });
  return absl::ResourceExhaustedError(absl::StrCat(
      "a server's tables have outgrown its --table-memory of ",
      FormatCount(static_cast<int64_t>(memory_)), " bytes; the largest is ", Printable(name),
      ", with ", FormatCount(size.second), " rows in ", FormatCount(size.first),
      " bytes. Resume with more servers or a higher --table-memory. With --resume-from, tables.",
      Printable(name), " can also take rowwise_adagrad, whose rows are smaller, and min_count or ",
      "evict_after_rounds, which slow its growth"));
}

absl::Status TableStore::CheckIds(int table, std::span<const RowId> ids) const {
  if (table >= 0 && table < graph_.tables_size() &&
      std::ranges::adjacent_find(ids, std::greater_equal()) == ids.end() &&
      (ids.empty() || (buckets_.Holds(ids.front()) && buckets_.Holds(ids.back())))) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "its rows must be of a table of the model, in ascending order, and in the shard's buckets");
}

absl::Status TableStore::Check(const v1::Pull& pull) const {
  size_t bytes = 0;
  for (const v1::Rows& rows : pull.rows()) {
    const std::vector<RowId> ids = IdsOf(rows);
    RETURN_IF_ERROR(CheckIds(rows.table(), ids));
    bytes += ids.size() * graph_.tables(rows.table()).dim() * sizeof(float);
  }
  if (bytes <= kMaxRowMessageBytes) return absl::OkStatus();
  return absl::FailedPreconditionError("it pulled more than 2 MiB of rows at once");
}

absl::StatusOr<bool> TableStore::Check(const RowSet& gradients) const {
  bool finite = true;
  for (const auto& [table, rows] : gradients) {
    RETURN_IF_ERROR(CheckIds(table, rows.ids));
    if (rows.values.size() != rows.ids.size() * GradientWidth(graph_.tables(table)))
      return absl::FailedPreconditionError("its rows have the wrong size");
    finite &= AllFinite(rows.values.data(), rows.values.size());
  }
  return finite;
}

void TableStore::Pin(bool pin) {
  for (TablePart& part : parts_) part.Pin(pin ? std::optional(round()) : std::nullopt);
}

HostBuffer TableStore::Read(const v1::Pull& pull) {
  std::vector<std::vector<RowId>> lists;
  size_t rows = 0;
  size_t floats = 0;
  for (const v1::Rows& list : pull.rows()) {
    rows += lists.emplace_back(IdsOf(list)).size();
    floats += lists.back().size() * graph_.tables(list.table()).dim();
  }
  HostBuffer values = pulled_.Acquire(floats);
  ForEachPart(rows, [&](size_t index) {
    float* out = values.data();
    for (int i = 0; i < pull.rows_size(); ++i) {
      const size_t dim = graph_.tables(pull.rows(i).table()).dim();
      TablePart& part = PartOf(pull.rows(i).table(), index);
      const std::span<const RowId> ids = part.buckets().Within(lists[i]);
      part.Read(ids, round(), pull.training(), /*pinned=*/!pull.training(),
                out + (ids.data() - lists[i].data()) * dim);
      out += lists[i].size() * dim;
    }
  });
  return values;
}

RowBlocks TableStore::Copy(const v1::Order::ReadRows& wanted) const {
  const Buckets buckets = {wanted.begin(), wanted.end()};
  RowBlocks blocks;
  for (size_t index = 0; index < kParts; ++index) {
    const TablePart& part = parts_.at(size_t{kParts} * wanted.table() + index);
    if (!part.buckets().Overlaps(buckets)) continue;
    wanted.with_state() ? part.CopyState(buckets, round(), blocks)
                        : part.CopyValues(buckets, round(), blocks);
  }
  return blocks;
}

std::vector<double> TableStore::Squares(const RowSet& gradients) const {
  std::vector<double> sums(empty() ? 0 : buckets_.end - buckets_.begin);
  for (const auto& [index, rows] : gradients) {
    const v1::Table& table = graph_.tables(index);
    for (size_t row = 0; row < rows.ids.size(); ++row) {
      double sum = 0;
      for (const double value : rows.values.span().subspan(row * GradientWidth(table), table.dim()))
        sum += value * value;
      sums[BucketOf(rows.ids[row]) - buckets_.begin] += sum;
    }
  }
  return sums;
}

absl::Status TableStore::Update(const RowSet& gradients, std::span<const RowStep> steps) {
  size_t count = 0;
  for (const auto& [table, rows] : gradients) count += rows.ids.size();
  std::atomic<bool> finite = true;
  ForEachPart(count, [&](size_t index) {
    for (const auto& [table, rows] : gradients) {
      TablePart& part = PartOf(table, index);
      const std::span<const RowId> ids = part.buckets().Within(rows.ids);
      const size_t skipped = (ids.data() - rows.ids.data()) * GradientWidth(graph_.tables(table));
      if (!part.Update(ids, rows.values.data() + skipped, steps[table], round())) finite = false;
    }
  });
  ++version_;
  return finite ? absl::OkStatus() : absl::OutOfRangeError("a table's rows became NaN or infinite");
}

absl::StatusOr<RowSet> RowsOf(const v1::Manifest& manifest, const RowBlocks& blocks) {
  TableStore store(manifest.job(), manifest.graph(), {.version = manifest.position().version()});
  for (const RowBlock& block : blocks) RETURN_IF_ERROR(store.Load(block));
  RowSet tables;
  v1::Order::ReadRows all;
  all.set_end(kBuckets);
  for (int index = 0; index < manifest.graph().tables_size(); ++index) {
    all.set_table(index);
    tables[index] = SortedRows(store.Copy(all));
  }
  return tables;
}

}  // namespace accrual

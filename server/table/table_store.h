#pragma once

#include <absl/status/statusor.h>

#include <deque>
#include <optional>
#include <vector>

#include "common/base/thread_pool.h"
#include "common/net/row_messages.h"
#include "proto/wire.pb.h"
#include "server/table/table_part.h"

namespace accrual {

// The rounds that a version includes, by which rows are evicted.
uint32_t RoundsOf(const v1::Job& job, int64_t version);

// One shard's part of all tables. Its results do not depend on the shards or on its threads.
class TableStore {
 public:
  struct Options {
    Buckets buckets = {};
    int64_t version = 0;
    size_t memory = SIZE_MAX;  // --table-memory.
  };

  TableStore(v1::Job job, v1::Graph graph, const Options& options);

  const v1::Graph& graph() const { return graph_; }
  bool empty() const { return graph_.tables().empty(); }
  Buckets buckets() const { return buckets_; }
  // Of all rows and counts, for TableSaver.
  const std::vector<RowMap*>& maps() const { return maps_; }

  // Takes a checkpoint's next block. Fails as CheckMemory does.
  absl::Status Load(const RowBlock& block);
  // Fails with kResourceExhausted past its memory, with a message for the user.
  absl::Status CheckMemory() const;
  // With `exact`, no evicted row is counted.
  v1::TableStats Stats(bool exact);

  // An error from these two is the worker's fault.
  absl::Status Check(const v1::Pull& pull) const;
  // Returns whether they are finite.
  absl::StatusOr<bool> Check(const RowSet& gradients) const;

  // As ParameterStore::Pin. Training goes on reading the current rows.
  void Pin(bool pin);
  HostBuffer Read(const v1::Pull& pull);
  RowBlocks Copy(const v1::Order::ReadRows& wanted) const;

  // The gradients' sum of squares in each of its buckets; none without tables.
  std::vector<double> Squares(const RowSet& gradients) const;
  // Makes the next version. `steps` are by table. Fails if a row is no longer finite.
  absl::Status Update(const RowSet& gradients, std::span<const RowStep> steps);

 private:
  // Each table is cut into so many, which threads share, and which grow one at a time.
  static constexpr int kParts = 16;

  uint32_t round() const { return RoundsOf(job_, version_); }
  TablePart& PartOf(int table, size_t part) { return parts_[size_t{kParts} * table + part]; }
  // Calls `work(part)` for each part, on several threads if there are enough `rows`.
  void ForEachPart(size_t rows, absl::FunctionRef<void(size_t)> work);
  absl::Status CheckIds(int table, std::span<const RowId> ids) const;
  v1::TableStats Count() const;

  const v1::Job job_;
  const v1::Graph graph_;
  const Buckets buckets_;
  const size_t memory_;
  int64_t version_;
  Arena arena_;
  std::deque<TablePart> parts_;
  std::vector<RowMap*> maps_;
  RowBuffers pulled_;
  std::optional<ThreadPool> threads_;
};

// The rows of a checkpoint's blocks, with all of its tables on one shard.
absl::StatusOr<RowSet> RowsOf(const v1::Manifest& manifest, const RowBlocks& blocks);

}  // namespace accrual

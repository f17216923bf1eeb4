#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "server/checkpoint/file.h"
#include "server/event.h"
#include "server/table/table_store.h"

namespace accrual {

// Writes a shard's tables for its checkpoints, as a base and then deltas, while training goes on.
// The server's thread copies the rows out in small pieces, and the background thread writes those.
// So only the first touches the tables, and no more than a few pieces are in memory.
class TableSaver {
 public:
  // The references must outlive it. `files` are those that the tables were loaded from, if a delta
  // can follow them.
  TableSaver(TableStore& tables, const Runtime& runtime, RowFiles files);

  // Those of the latest save that succeeded.
  const RowFiles& files() const { return files_; }

  // Saves the tables as they are now, and then calls `done`. One save runs at a time.
  void Save(const CheckpointName& name, std::function<void(absl::Status)> done);
  // Ends any save, as one that has failed.
  void Abandon();
  // After each update, which may have copied rows out.
  void OnUpdate();
  // Whether the disk is so far behind that training must wait. `on_written` tells when to ask
  // again.
  bool behind() const { return saving_ && saving_->queued_bytes > saving_->max_queued_bytes; }

  std::function<void()> on_written;

 private:
  struct Saving {
    std::shared_ptr<RowFileWriter> writer;
    std::function<void(absl::Status)> done;
    bool base = false;
    size_t max_queued_bytes = 0;
    size_t queued_bytes = 0;
    size_t next_map = 0;
  };

  void Advance();
  void Queue(RowBlocks blocks, size_t bytes);
  void End(const absl::StatusOr<v1::RowFile>& file);

  TableStore& tables_;
  const Runtime& runtime_;
  RowFiles files_;
  // Tasks hold it weakly, and their results are dropped once it is gone.
  std::shared_ptr<Saving> saving_;
};

}  // namespace accrual

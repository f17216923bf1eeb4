#include "server/table/table_saver.h"

#include <algorithm>

namespace accrual {
namespace {

constexpr size_t kPieceBytes = size_t{1} << 20;
// The disk has the next piece at hand while the server's thread is busy with an update.
constexpr size_t kBytesAhead = 4 * kPieceBytes;
// Of the tables' bytes, the share that may wait for the disk.
constexpr size_t kQueuedShare = 32;
// A new base is written once a restart would read more files, or twice the bytes of one.
constexpr int kMaxFiles = 64;

}  // namespace

TableSaver::TableSaver(TableStore& tables, const Runtime& runtime, RowFiles files)
    : tables_(tables), runtime_(runtime), files_(std::move(files)) {
  for (RowMap* map : tables_.maps()) map->ForgetChanges();
}

void TableSaver::Save(const CheckpointName& name, std::function<void(absl::Status)> done) {
  size_t all_bytes = 0;
  size_t changed_bytes = 0;
  for (const RowMap* map : tables_.maps()) {
    const size_t record = RowBlock{map->header(), {}}.record_bytes();
    all_bytes += map->size() * record;
    changed_bytes += map->ChangedCount() * record;
  }
  // A second checkpoint of one version must leave the first one's file alone.
  if ((files_.empty() ? all_bytes : changed_bytes) == 0) return done(absl::OkStatus());
  size_t chain_bytes = changed_bytes;
  for (const v1::RowFile& file : files_) chain_bytes += file.bytes();
  saving_ = std::make_shared<Saving>(
      std::make_shared<RowFileWriter>(runtime_.disk, absl::StrCat(name.file(), kRowFileSuffix)),
      std::move(done), files_.empty() || files_.size() >= kMaxFiles || chain_bytes > 2 * all_bytes,
      std::max(all_bytes / kQueuedShare, 2 * kBytesAhead));
  for (RowMap* map : tables_.maps()) map->BeginSave(saving_->base);
  Advance();
}

void TableSaver::Abandon() {
  if (saving_) End(absl::CancelledError("the job has been restarted"));
}

void TableSaver::OnUpdate() {
  if (!saving_) return;
  RowBlocks blocks;
  size_t bytes = 0;
  for (RowMap* map : tables_.maps()) bytes += map->TakeCopied(blocks);
  Queue(std::move(blocks), bytes);
}

void TableSaver::Advance() {
  Saving& saving = *saving_;
  const std::vector<RowMap*>& maps = tables_.maps();
  while (saving.queued_bytes < kBytesAhead && saving.next_map < maps.size()) {
    RowBlocks blocks;
    size_t bytes = 0;
    while (bytes < kPieceBytes && saving.next_map < maps.size()) {
      const size_t taken = maps[saving.next_map]->TakeUnsaved(kPieceBytes, blocks);
      bytes += taken;
      if (taken == 0) ++saving.next_map;
    }
    Queue(std::move(blocks), bytes);
  }
  if (saving.queued_bytes > 0) return;
  runtime_.background([this, weak = std::weak_ptr(saving_), writer = saving.writer] {
    return event::Done{[this, weak, file = writer->Finish()] {
      if (!weak.expired()) End(file);
    }};
  });
}

void TableSaver::Queue(RowBlocks blocks, size_t bytes) {
  if (bytes == 0) return;
  saving_->queued_bytes += bytes;
  runtime_.background([this, weak = std::weak_ptr(saving_), writer = saving_->writer,
                       blocks = std::move(blocks), bytes] {
    return event::Done{[this, weak, bytes, status = writer->Append(blocks)] {
      if (weak.expired()) return;
      saving_->queued_bytes -= bytes;
      status.ok() ? Advance() : End(status);
      if (on_written) on_written();
    }};
  });
}

void TableSaver::End(const absl::StatusOr<v1::RowFile>& file) {
  const std::shared_ptr<Saving> saving = std::exchange(saving_, nullptr);
  for (RowMap* map : tables_.maps()) map->EndSave(file.ok());
  if (file.ok()) {
    if (saving->base) files_.Clear();
    *files_.Add() = *file;
  }
  saving->done(file.status());
}

}  // namespace accrual

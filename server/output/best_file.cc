#include "server/output/best_file.h"

#include <absl/strings/str_cat.h>

#include <string>
#include <utility>
#include <vector>

#include "common/tensor/safetensors.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

constexpr std::string_view kPrefix = "best-";

uint64_t ChecksumOf(const Disk& disk, std::string_view name) {
  const absl::StatusOr<Bytes> file = disk.Read(name);
  return file.ok() ? Checksum(file->view) : 0;
}

}  // namespace

std::string BestFile::KeptName(uint64_t checksum) {
  return absl::StrCat(kCheckpointFolder, "/", kPrefix, absl::Hex(checksum, absl::kZeroPad16),
                      ".safetensors");
}

BestFile::BestFile(Disk& disk, const v1::Graph& graph, uint64_t checkpointed,
                   std::string_view constants)
    : disk_(disk),
      graph_(graph),
      constants_(constants),
      written_(checkpointed),
      begun_(checkpointed) {
  const std::string kept = KeptName(checkpointed);
  if (checkpointed != 0 &&
      (ChecksumOf(disk, kBestModelFile) == checkpointed ||
       (ChecksumOf(disk, kept) == checkpointed && disk.Rename(kept, kBestModelFile).ok()))) {
    current_ = checkpointed;
  }
  for (const std::string& name :
       disk.List(kCheckpointFolder).value_or(std::vector<std::string>())) {
    if (name.starts_with(kPrefix) && name.size() == kept.size() - kCheckpointFolder.size() - 1) {
      disk.Remove(absl::StrCat(kCheckpointFolder, "/", name)).IgnoreError();
    }
  }
}

absl::Status BestFile::Replace(HostBuffer weights) {
  unsaved_ = std::move(weights);
  return Flush();
}

absl::Status BestFile::Flush() {
  if (!unsaved_) return absl::OkStatus();
  const bool keeps = current_ != 0 && (current_ == written_ || current_ == begun_) &&
                     disk_.Rename(kBestModelFile, KeptName(current_)).ok();
  absl::Status status = SaveWeights(disk_, kBestModelFile, graph_, unsaved_, constants_);
  if (!status.ok()) {
    if (keeps) disk_.Rename(KeptName(current_), kBestModelFile).IgnoreError();
    return status;
  }
  if (keeps) kept_.insert(current_);
  unsaved_ = {};
  current_ = ChecksumOf(disk_, kBestModelFile);
  return status;
}

void BestFile::OnCheckpointBegun() {
  begun_ = checksum();
  RemoveUnnamed();
}

void BestFile::OnCheckpointWritten() {
  written_ = begun_;
  RemoveUnnamed();
}

void BestFile::RemoveUnnamed() {
  std::erase_if(kept_, [&](uint64_t checksum) {
    return checksum != written_ && checksum != begun_ && disk_.Remove(KeptName(checksum)).ok();
  });
}

}  // namespace accrual

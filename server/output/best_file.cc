#include "server/output/best_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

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

BestFile::BestFile(Disk& disk, const v1::Graph& graph, const NamedBests& named, uint64_t wanted,
                   std::string_view constants)
    : disk_(disk), graph_(graph), named_(named), constants_(constants) {
  for (const std::string& name :
       disk.List(kCheckpointFolder).value_or(std::vector<std::string>())) {
    std::string_view digits = name;
    if (uint64_t checksum = 0; absl::ConsumePrefix(&digits, kPrefix) &&
                               absl::ConsumeSuffix(&digits, ".safetensors") &&
                               absl::SimpleHexAtoi(digits, &checksum)) {
      kept_.insert(checksum);
    }
  }
  const uint64_t found = wanted == 0 ? 0 : ChecksumOf(disk, kBestModelFile);
  if (found == wanted) {
    current_ = wanted;
  } else if (ChecksumOf(disk, KeptName(wanted)) == wanted) {
    MoveAside(found);
    if (disk.Rename(KeptName(wanted), kBestModelFile).ok()) current_ = wanted;
    kept_.erase(wanted);
  }
  RemoveUnnamed();
}

bool BestFile::MoveAside(uint64_t checksum) {
  if (checksum == 0 || !named_.NamesFile(checksum) ||
      !disk_.Rename(kBestModelFile, KeptName(checksum)).ok()) {
    return false;
  }
  kept_.insert(checksum);
  return true;
}

absl::Status BestFile::Replace(HostBuffer weights) {
  unsaved_ = std::move(weights);
  return Flush();
}

absl::Status BestFile::Flush() {
  if (!unsaved_) return absl::OkStatus();
  const bool keeps = MoveAside(current_);
  absl::Status status = SaveWeights(disk_, kBestModelFile, graph_, unsaved_, constants_);
  if (!status.ok()) {
    if (keeps) disk_.Rename(KeptName(current_), kBestModelFile).IgnoreError();
    return status;
  }
  unsaved_ = {};
  current_ = ChecksumOf(disk_, kBestModelFile);
  return status;
}

void BestFile::RemoveUnnamed() {
  std::erase_if(kept_, [&](uint64_t checksum) {
    return !named_.NamesFile(checksum) && disk_.Remove(KeptName(checksum)).ok();
  });
}

}  // namespace accrual

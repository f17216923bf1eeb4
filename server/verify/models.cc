#include "server/verify/models.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/job/job.h"
#include "common/tensor/safetensors.h"
#include "server/checkpoint/file.h"
#include "server/output/best_file.h"
#include "server/output/best_tables.h"
#include "server/output/model_info.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

constexpr std::string_view kExtension = ".safetensors";

template <typename T>
absl::StatusOr<T> AsDamage(absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return absl::DataLossError(result.status().message());
}

std::string IndexOf(const std::string& folder) { return absl::StrCat(folder, kTablesIndexFile); }

bool IsModel(std::string_view name) {
  if (name == kModelFile || name == kBestModelFile || name == kEmaFile || name == kTrainedFile)
    return true;
  return (name.starts_with("model-epoch-") || name.starts_with("model-update-")) &&
         name.ends_with(kExtension);
}

bool HasChecksum(const Disk& disk, std::string_view name, uint64_t checksum) {
  const absl::StatusOr<Bytes> file = disk.Read(name);
  return file.ok() && Checksum(file->view) == checksum;
}

// In the order in which a running job moves them, so that none slips past.
bool HoldsBestFile(const Disk& disk, const v1::Manifest& manifest) {
  const uint64_t checksum = manifest.record().best_checksum();
  return checksum == 0 || HasChecksum(disk, kBestModelFile, checksum) ||
         HasChecksum(disk, BestFile::KeptName(checksum), checksum);
}

bool HoldsBestTables(const Disk& disk, const v1::Manifest& manifest) {
  const int64_t version = manifest.record().best_version();
  return !manifest.record().has_best() || !HasTableFiles(manifest.graph()) ||
         UpdateOfTables(disk, kBestModelFile) == version ||
         UpdateOfTables(disk, BestTables::AsideName(version)) == version;
}

// The best version is kept for whichever checkpoint the job last knew to be whole.
void VerifyBestIsKept(const std::vector<v1::Manifest>& resumable, Findings& findings) {
  const Disk& disk = findings.disk();
  const CheckpointName newest = CheckpointName::Of(resumable.back());
  const auto verify = [&](const std::string& name, auto holds) {
    findings.Check(name, newest.file(), [&] {
      if (std::ranges::any_of(resumable, std::bind_front(holds, std::cref(disk))))
        return absl::OkStatus();
      return absl::DataLossError(absl::StrCat(disk.PathOf(name), " is not the one that ",
                                              newest.file(), " names; restore it from a copy"));
    });
  };
  verify(std::string(kBestModelFile), HoldsBestFile);
  verify(IndexOf(TablesFolderOf(kBestModelFile)), HoldsBestTables);
}

absl::Status VerifyKeptAside(Findings& findings) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, findings.disk().List(kCheckpointFolder));
  for (const std::string& name : names) {
    if (!name.starts_with("best-")) continue;
    const std::string path = absl::StrCat(kCheckpointFolder, "/", name);
    if (name.ends_with("-tables") && findings.disk().Has(IndexOf(path)))
      VerifyTables(path, findings);
    if (!name.ends_with(kExtension)) continue;
    findings.Check(path, "", [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Bytes file, AsDamage(findings.disk().Read(path)));
      if (BestFile::KeptName(Checksum(file.view)) == path) return absl::OkStatus();
      return absl::DataLossError(findings.disk().PathOf(path) +
                                 " is damaged: it does not match the checksum in its name");
    });
  }
  return absl::OkStatus();
}

// Only in a finished run: a running one replaces the tables, and then their weights.
void VerifyPair(const std::string& name, const v1::Manifest& manifest, Findings& findings) {
  const Disk& disk = findings.disk();
  if (!HasTableFiles(manifest.graph())) return;
  findings.Check(IndexOf(TablesFolderOf(name)), name, [&]() -> absl::Status {
    RETURN_IF_ERROR(ReadTablesIndex(disk, TablesFolderOf(name)).status());
    // A script's tensors may have been laid out otherwise when an earlier file was written.
    if (IsExternal(manifest.job()) && name != kModelFile) return absl::OkStatus();
    const Bytes file = disk.Read(name).value_or(Bytes{});
    const absl::StatusOr<WeightsFile> weights = CheckWeightsFile(file.view);
    // Damaged weights have a line of their own.
    return weights.ok() ? CheckTablesBelong(disk, manifest.graph(), name, *weights)
                        : absl::OkStatus();
  });
}

// Fills in `job` from the run's job.yaml, if that is good.
void VerifyDescription(v1::Job& job, Findings& findings) {
  const Disk& disk = findings.disk();
  if (!disk.Has(kJobFile)) return;
  const absl::StatusOr<JobFile> file = AsDamage(LoadStoredJob(disk));
  findings.Check(std::string(kJobFile), "", [&] { return file.status(); });
  if (!file.ok()) return;
  job = file->job;
  findings.Check(std::string(kModelInfoFile), "",
                 [&] { return AsDamage(ReadModelInfo(disk, job)).status(); });
}

}  // namespace

void VerifyTables(const std::string& folder, Findings& findings) {
  const Disk& disk = findings.disk();
  const absl::StatusOr<TablesIndex> index = ReadTablesIndex(disk, folder);
  findings.Check(IndexOf(folder), "", [&] { return index.status(); });
  if (!index.ok()) return;
  for (const TablesIndex::File& file : index->files) {
    findings.Check(absl::StrCat(folder, "/", file.name), index->weights_checksum + file.checksum,
                   [&] { return ReadTableFile(disk, folder, file).status(); });
  }
}

bool VerifyModel(const std::string& name, Findings& findings) {
  const Disk& disk = findings.disk();
  ++findings.models;
  bool lacks_hash = false;
  findings.Check(name, "", [&]() -> absl::Status {
    const absl::StatusOr<Bytes> file = AsDamage(disk.Read(name));
    // A running job has moved it aside. Whether it must be there is checked elsewhere.
    if (!file.ok()) return disk.Has(name) ? file.status() : absl::OkStatus();
    const absl::StatusOr<WeightsFile> weights = CheckWeightsFile(file->view);
    if (!weights.ok())
      return absl::DataLossError(absl::StrCat(disk.PathOf(name), " ", weights.status().message()));
    lacks_hash = !weights->has_hash;
    return absl::OkStatus();
  });
  const std::string folder = TablesFolderOf(name);
  if (disk.Has(IndexOf(folder))) VerifyTables(folder, findings);
  if (lacks_hash)
    findings.Note(disk.PathOf(name) +
                  " has no hash: an earlier release or another program wrote it");
  return lacks_hash;
}

absl::Status VerifyModels(const std::vector<v1::Manifest>& resumable, Findings& findings) {
  const Disk& disk = findings.disk();
  const v1::Manifest newest = resumable.empty() ? v1::Manifest() : resumable.back();
  v1::Job job = newest.job();
  VerifyDescription(job, findings);
  nlohmann::json summary = ReadSummary(disk);
  const bool finished = summary["status"] == "finished";
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(""));
  bool from_earlier_release = false;
  for (const std::string& name : names) {
    if (!IsModel(name)) continue;
    from_earlier_release |= VerifyModel(name, findings);
    if (finished && name != kEmaFile && name != kTrainedFile) VerifyPair(name, newest, findings);
  }
  RETURN_IF_ERROR(VerifyKeptAside(findings));
  // Without job.yaml, only the checkpoints were copied.
  if (!resumable.empty() && disk.Has(kJobFile)) VerifyBestIsKept(resumable, findings);
  if (!finished) return absl::OkStatus();
  findings.Expect(std::string(kModelFile));
  if (summary["best_epoch"].is_number()) findings.Expect(std::string(kBestModelFile));
  if (from_earlier_release) return absl::OkStatus();
  if (job.has_ema()) findings.Expect(std::string(kEmaFile));
  if (!newest.graph().constants().empty()) findings.Expect(std::string(kTrainedFile));
  return absl::OkStatus();
}

}  // namespace accrual

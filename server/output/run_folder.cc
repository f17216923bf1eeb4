#include "server/output/run_folder.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/job/yaml_writer.h"
#include "server/checkpoint/constants.h"
#include "server/checkpoint/store.h"
#include "server/output/model_info.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

absl::Status OwnFile(const std::string& path) {
  return BadInput(path, " is your own file, and the run would replace it; choose another ",
                  "folder with --out");
}

// From job.yaml, or from the checkpoints if only they were copied.
absl::StatusOr<v1::Job> ReadStoredJob(const Disk& disk) {
  if (disk.Has(kJobFile)) {
    ASSIGN_OR_RETURN(const JobFile file, LoadStoredJob(disk));
    return file.job;
  }
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest,
                   CheckpointStore(disk).NewestManifest());
  if (!manifest) return BadInput("it has no ", kJobFile, ", and no good checkpoint of shard 0");
  return manifest->job();
}

}  // namespace

absl::StatusOr<JobFile> LoadStoredJob(const Disk& disk) {
  if (!disk.Has(kJobFile)) {
    RETURN_IF_ERROR(disk.failure());
    return BadInput(disk.PathOf(""), ": has no ", kJobFile,
                    "; name a run's output folder, such as runs/NAME");
  }
  ASSIGN_OR_RETURN(const Bytes text, disk.Read(kJobFile));
  return ParseJob(std::string(text.view), disk.PathOf(kJobFile));
}

nlohmann::json ReadSummary(const Disk& disk) {
  const absl::StatusOr<Bytes> file = disk.Read(kSummaryFile);
  nlohmann::json summary = nlohmann::json::parse(file.ok() ? file->view : "", nullptr, false);
  return summary.is_object() ? summary : nlohmann::json::object();
}

absl::StatusOr<FileDescriptor> LockShard(const std::filesystem::path& folder, int shard) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    return BadInput(folder.string(), ": cannot create the output folder: ", error.message(),
                    "; choose another with --out");
  }
  const std::filesystem::path path = folder / LockFile(shard);
  FileDescriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.valid()) {
    return BadInput(FileError(folder, "write there").message(),
                    "; choose another folder with --out");
  }
  // Any other error is a file system without locks, where the job must still run.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::UnavailableError(
        absl::StrCat(folder.string(), ": another server is using this folder for shard ", shard));
  }
  return lock;
}

absl::Status CheckNoOwnFiles(const Disk& disk) {
  if (disk.Has(kJobFile)) {
    ASSIGN_OR_RETURN(const Bytes job, disk.Read(kJobFile));
    return job.view.starts_with(kJobHeader) ? absl::OkStatus() : OwnFile(disk.PathOf(kJobFile));
  }
  for (const std::string_view file :
       {kSummaryFile, kMetricsFile, kModelInfoFile, kTrainedFile, kEmaFile}) {
    if (disk.Has(file)) return OwnFile(disk.PathOf(file));
  }
  return disk.failure();
}

bool HoldsOwnReport(const Disk& disk) {
  if (!disk.Has(kReportFile)) return false;
  const absl::StatusOr<Bytes> page = disk.Read(kReportFile);
  return !page.ok() || !page->view.starts_with(kPageHeader);
}

absl::StatusOr<std::optional<StoredRun>> FindStoredRun(const Disk& disk) {
  ASSIGN_OR_RETURN(const CheckpointNames names, CheckpointStore(disk).ListAll());
  nlohmann::json summary = ReadSummary(disk);
  RETURN_IF_ERROR(disk.failure());
  const bool has_weights =
      disk.Has(kModelFile) || disk.Has(kBestModelFile) ||
      std::ranges::any_of(names, [](const CheckpointName& name) { return name.id.version > 0; });
  // A job that went wrong at once can be mended and started again. Workers that wait for
  // their server would be refused by a new run.
  const bool failed_at_start = summary["status"] == "failed" && summary["workers_wait"] != true &&
                               (!names.empty() || summary["updates"] == 0);
  if (!has_weights && (failed_at_start || (names.empty() && !disk.Has(kMetricsFile))))
    return std::nullopt;
  absl::StatusOr<v1::Job> job = ReadStoredJob(disk);
  RETURN_IF_ERROR(disk.failure());
  if (!job.ok()) {
    return BadInput(disk.PathOf(""), " holds a model of an unknown job (", job.status().message(),
                    "); choose another folder with --out, or replace it with --overwrite");
  }
  const bool finished =
      disk.Has(kModelFile) && summary["status"] == "finished" &&
      (summary["epochs"] >= MaxEpochs(*job) || summary["stopped_early"] == true ||
       (job->training().has_max_updates() && summary["updates"] >= job->training().max_updates()));
  return StoredRun{*std::move(job), finished};
}

std::vector<std::string> ResumeDifferences(const v1::Job& stored, v1::Job job) {
  // The content of these files is checked instead.
  *job.mutable_data()->mutable_train() = stored.data().train();
  if (job.data().has_validation() && stored.data().has_validation()) {
    *job.mutable_data()->mutable_validation() = stored.data().validation();
  }
  if (job.model().has_init() && stored.model().has_init()) {
    job.mutable_model()->set_init(stored.model().init());
  }
  if (job.model().has_onnx() && stored.model().has_onnx()) {
    job.mutable_model()->set_onnx(stored.model().onnx());
  }
  v1::Training& training = *job.mutable_training();
  if (MaxEpochs(job) > MaxEpochs(stored)) training.set_epochs(stored.training().epochs());
  if (stored.training().has_max_updates() && training.has_max_updates()) {
    training.set_max_updates(std::min(training.max_updates(), stored.training().max_updates()));
  }
  return JobDifferences(stored, job);
}

absl::Status DifferentJob(const Disk& disk, const std::vector<std::string>& differences) {
  return BadInput(disk.PathOf(""), " holds a run of a different job (",
                  absl::StrJoin(differences, "; "),
                  "); go on from it in a new folder with --out NEW ", "--resume-from ",
                  disk.PathOf(""), ", or replace it with --overwrite");
}

absl::Status CheckSameJob(const Disk& disk, const v1::Job& stored, const v1::Job& job) {
  const std::vector<std::string> differences = ResumeDifferences(stored, job);
  return differences.empty() ? absl::OkStatus() : DifferentJob(disk, differences);
}

absl::Status ClearFolder(Disk& disk, std::string_view spared) {
  for (const std::string_view file : {kSummaryFile, kModelFile, kBestModelFile, kTrainedFile,
                                      kEmaFile, kMetricsFile, kModelInfoFile}) {
    RETURN_IF_ERROR(disk.Remove(file));
  }
  for (const std::string_view file : {kModelFile, kBestModelFile})
    RETURN_IF_ERROR(RemoveTables(disk, file));
  ASSIGN_OR_RETURN(const std::vector<std::string> files, disk.List(kCheckpointFolder));
  for (const std::string& file : files) {
    const std::string_view stem = absl::StripSuffix(WithoutRowSuffix(file), kPartialSuffix);
    if (!CheckpointName::Parse(stem) || stem == spared) continue;
    RETURN_IF_ERROR(disk.Remove(absl::StrCat(kCheckpointFolder, "/", file)));
  }
  RETURN_IF_ERROR(disk.Remove(kConstantsFile));
  return disk.Remove(kJobFile);
}

bool HoldsOtherText(const Disk& disk, const v1::Job& job) {
  const absl::StatusOr<Bytes> stored = disk.Read(kJobFile);
  return stored.ok() && stored->view != absl::StrCat(kJobHeader, WriteYaml(job));
}

absl::Status ReopenFolder(Disk& disk, const v1::Job& job, const v1::Job& before) {
  // First, since it promises a model.
  RETURN_IF_ERROR(disk.Remove(kSummaryFile));
  // Keep the finished model when the job is extended.
  if (disk.Has(kModelFile) && Extends(job, before)) {
    const std::string end = MaxEpochs(job) > MaxEpochs(before)
                                ? absl::StrCat("epoch-", MaxEpochs(before))
                                : absl::StrCat("update-", before.training().max_updates());
    const std::string kept = absl::StrCat("model-", end, ".safetensors");
    if (UpdateOfTables(disk, kModelFile)) {
      RETURN_IF_ERROR(RemoveTables(disk, kept));
      RETURN_IF_ERROR(disk.Rename(TablesFolderOf(kModelFile), TablesFolderOf(kept)));
    }
    RETURN_IF_ERROR(disk.Rename(kModelFile, kept));
  }
  if (!HoldsOwnReport(disk)) RETURN_IF_ERROR(disk.Remove(kReportFile));
  // A restart must not need space on a full disk.
  if (disk.Has(kJobFile) && !HoldsOtherText(disk, job)) return absl::OkStatus();
  RETURN_IF_ERROR(disk.Write(kJobFile, {kJobHeader, WriteYaml(job)}));
  return AwaitStored(disk);  // `train` restarts its servers from it.
}

}  // namespace accrual

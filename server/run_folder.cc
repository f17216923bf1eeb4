#include "server/run_folder.h"

#include <absl/strings/str_join.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "common/status.h"
#include "common/text.h"
#include "common/yaml_writer.h"

namespace accrual {
namespace {

constexpr std::string_view kWaysOn =
    "choose another folder with --out, or replace it with --overwrite";
constexpr std::string_view kJobHeader =
    "# Written by accrual: the job as it ran, with every default.\n";

absl::Status OwnFile(const std::filesystem::path& path) {
  return BadInput(path.string(), " is your own file, and the run would replace it; choose another ",
                  "folder with --out");
}

}  // namespace

absl::StatusOr<JobFile> LoadStoredJob(const std::filesystem::path& folder) {
  if (access((folder / kJobFile).c_str(), F_OK) != 0) {
    return BadInput(folder.string(), ": has no ", kJobFile,
                    "; name a run's output folder, such as runs/NAME");
  }
  return LoadJob(folder / kJobFile);
}

absl::StatusOr<RunFolder> RunFolder::Lock(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) {
    return BadInput(path.string(), ": cannot create the output folder: ", error.message(),
                    "; choose another with --out");
  }
  FileDescriptor lock(open((path / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.valid()) {
    return BadInput(FileError(path, "write there").message(), "; choose another folder with --out");
  }
  // Any other error is a file system without locks, where the job must still run.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return BadInput(path.string(), ": another server is using this folder; stop it, or choose ",
                    "another with --out");
  }
  RunFolder folder(path, std::move(lock));
  if (folder.Has(kJobFile)) {
    ASSIGN_OR_RETURN(const Bytes job, MapFile(path / kJobFile));
    if (!job.view.starts_with(kJobHeader)) return OwnFile(path / kJobFile);
  }
  for (const std::string_view file : {kSummaryFile, kMetricsFile}) {
    if (folder.Has(file) && !folder.Has(kJobFile)) return OwnFile(path / file);
  }
  return folder;
}

absl::StatusOr<std::optional<v1::Job>> RunFolder::StoredJob() const {
  if (!Has(kModelFile) && !Has(kBestModelFile)) return std::nullopt;
  const absl::StatusOr<JobFile> stored = LoadJob(path_ / kJobFile);
  if (stored.ok()) return stored->job;
  return BadInput(path_.string(), " holds a model of an unknown job (", stored.status().message(),
                  "); ", kWaysOn);
}

absl::StatusOr<bool> RunFolder::CheckSameJob(const v1::Job& job) const {
  ASSIGN_OR_RETURN(const std::optional<v1::Job> stored, StoredJob());
  if (!stored) return false;
  if (const auto differences = JobDifferences(*stored, job); !differences.empty()) {
    return BadInput(path_.string(), " holds the model of a different job (",
                    absl::StrJoin(differences, "; "), "); ", kWaysOn);
  }
  const auto root = [](const v1::Job& of) {
    return (std::filesystem::path(of.folder()) / of.data().root()).string();
  };
  if (Has(kModelFile) && root(*stored) != root(job)) {
    spdlog::warn("the model in {} was trained on the data in {}, not {}; if that differs, {}",
                 Printable(path_.string()), Printable(root(*stored)), Printable(root(job)),
                 kWaysOn);
  }
  if (Has(kModelFile)) return true;
  spdlog::warn("the earlier run in {} did not finish; training again from the start",
               Printable(path_.string()));
  return false;
}

absl::Status RunFolder::Begin(const v1::Job& job) const {
  for (const std::string_view file : {kModelFile, kBestModelFile, kSummaryFile, kMetricsFile}) {
    if (unlink((path_ / file).c_str()) != 0 && errno != ENOENT) {
      return FileError(path_ / file, "remove it");
    }
  }
  return WriteFile(path_ / kJobFile, {kJobHeader, WriteYaml(job)});
}

bool RunFolder::Has(std::string_view file) const {
  return access((path_ / file).c_str(), F_OK) == 0;
}

}  // namespace accrual

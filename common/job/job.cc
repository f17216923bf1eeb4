#include "common/job/job.h"

#include <map>

#include "common/base/files.h"
#include "common/base/status.h"
#include "common/job/resolve.h"
#include "common/job/yaml_writer.h"
#include "common/store/object_url.h"

namespace accrual {
namespace {

constexpr size_t kMaxJobBytes = 1 << 20;

}  // namespace

absl::StatusOr<JobFile> LoadJob(const std::filesystem::path& path,
                                const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobBytes));
  return ParseJob(text, path, overrides);
}

absl::StatusOr<JobFile> ParseJob(const std::string& text, const std::filesystem::path& path,
                                 const std::vector<std::string>& overrides) {
  // First, since other errors quote the text.
  RETURN_IF_ERROR(Annotate(RefuseCredentials(text), path.string()));
  for (const std::string& value : overrides)
    RETURN_IF_ERROR(Annotate(RefuseCredentials(value), "--set"));
  JobFile file;
  ASSIGN_OR_RETURN(file.locations, ReadYaml(text, path.string(), overrides, file.job));
  // Flags alone change the script's optimizer, unless they name another.
  if (IsExternal(file.job) && !file.locations.InFile("optimizer") &&
      !file.job.optimizer().has_type()) {
    file.incomplete = file.job;
  }
  RETURN_IF_ERROR(ResolveJob(path, file));
  if (file.incomplete) {
    file.incomplete->set_name(file.job.name());
    file.incomplete->set_folder(file.job.folder());
  }
  return file;
}

absl::StatusOr<JobFile> JobFromScript(const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(JobFile file, ParseJob("model: external", "job", overrides));
  if (!IsExternal(file.job)) return BadInput("give a job file; see the examples");
  if (file.incomplete && file.job.name() == "job") file.incomplete->clear_name();
  return file;
}

absl::StatusOr<JobFile> CompleteJob(const JobFile& file, const std::string& script) {
  JobFile whole{.job = {}, .locations = file.locations, .warnings = {}};
  v1::Job& job = whole.job;
  RETURN_IF_ERROR(ReadYaml(script, "accrual.join", {}, job).status());
  const v1::Job given = file.incomplete.value_or(v1::Job());
  job.MergeFrom(given);
  if (given.has_schedule() && job.has_script()) {
    job.mutable_script()->clear_scheduled();
    job.mutable_script()->clear_plateau_metric();
  }
  if (!job.script().groups().empty()) {
    v1::Optimizer changes = given.optimizer();
    changes.clear_clip_norm();
    for (v1::Optimizer& group : *job.mutable_script()->mutable_groups()) {
      if (!changes.betas().empty()) group.clear_betas();
      group.MergeFrom(changes);
    }
    job.mutable_optimizer()->clear_betas();
    job.mutable_optimizer()->MergeFrom(job.script().groups(0));
  }
  RETURN_IF_ERROR(ResolveJob("job", whole));
  return whole;
}

std::vector<std::string> InexactSettings(const v1::Job& job) {
  const v1::Training& training = job.training();
  std::vector<std::string> reasons;
  if (training.consistency() == v1::Training::ASP) {
    reasons.emplace_back("asp applies contributions in the order of their arrival");
  }
  if (!training.deterministic()) reasons.emplace_back("training.deterministic is false");
  if (training.compression() == v1::Training::Compression::TOPK) {
    reasons.emplace_back("topk keeps what it has not sent yet with each worker");
  }
  if (job.local_optimizer().keep_state()) {
    reasons.emplace_back("local_optimizer.keep_state keeps state with each worker");
  }
  return reasons;
}

std::vector<std::string> JobDifferences(const v1::Job& before, const v1::Job& after) {
  std::map<std::string, std::pair<std::string, std::string>> values;
  for (const auto& [key, value] : ResultKeys(before)) values[key].first = value;
  for (const auto& [key, value] : ResultKeys(after)) values[key].second = value;
  const auto show = [](const std::string& value) { return value.empty() ? "unset" : value; };
  std::vector<std::string> differences;
  for (const auto& [key, pair] : values) {
    if (pair.first != pair.second) {
      differences.push_back(absl::StrCat(key, ": ", show(pair.first), " -> ", show(pair.second)));
    }
  }
  return differences;
}

}  // namespace accrual

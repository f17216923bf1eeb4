#pragma once

#include <absl/status/statusor.h>

#include <climits>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/job/yaml_reader.h"
#include "proto/job.pb.h"

namespace accrual {

// A checked job with its defaults filled in. Only `training.slots` may still be missing, and
// `local_optimizer` is set exactly if workers take local steps.
struct JobFile {
  v1::Job job;
  KeyLocations locations;
  // What is allowed, but probably not what the user wants.
  std::vector<std::string> warnings;
  // Set if the job is external and has no optimizer: its keys as they were written. The first
  // worker's script is then to complete it, and `job` has only defaults in the meantime.
  std::optional<v1::Job> incomplete = {};
};

// `overrides` are the values of --set.
absl::StatusOr<JobFile> LoadJob(const std::filesystem::path& path,
                                const std::vector<std::string>& overrides = {});

// As if `text` were the content of `path`.
absl::StatusOr<JobFile> ParseJob(const std::string& text, const std::filesystem::path& path,
                                 const std::vector<std::string>& overrides = {});

// Of a command without a job file.
absl::StatusOr<JobFile> JobFromScript(const std::vector<std::string>& overrides);

// Gives an incomplete job the keys of `script`, a job's text, that it does not have itself.
absl::StatusOr<JobFile> CompleteJob(const JobFile& file, const std::string& script);

// The keys that affect the result and differ, each as "key: old -> new".
std::vector<std::string> JobDifferences(const v1::Job& before, const v1::Job& after);

// Why the result of this job depends on its workers, if it does.
std::vector<std::string> InexactSettings(const v1::Job& job);

// Whether the workers are the user's own programs, which bring the model and the data.
inline bool IsExternal(const v1::Job& job) { return job.model().external(); }

// A job with training.max_updates need not count its epochs.
inline int MaxEpochs(const v1::Job& job) {
  return job.training().has_epochs() ? job.training().epochs() : INT_MAX;
}

// Whether `job` trains for longer than `before`.
inline bool Extends(const v1::Job& job, const v1::Job& before) {
  return MaxEpochs(job) > MaxEpochs(before) ||
         job.training().max_updates() > before.training().max_updates();
}

// The settings of each parameter group.
inline std::vector<v1::Optimizer> GroupsOf(const v1::Job& job) {
  if (job.script().groups().empty()) return {job.optimizer()};
  return {job.script().groups().begin(), job.script().groups().end()};
}

// Whether a round makes one update.
inline bool SumsRounds(const v1::Job& job) {
  return job.training().consistency() == v1::Training::BSP && job.training().accrue();
}

inline bool Validates(const v1::Job& job) {
  return job.data().has_validation() || job.data().has_validation_split();
}

// Whether it has keys that would do nothing without validation data.
inline bool NeedsValidation(const v1::Job& job) {
  return job.has_best() || job.training().has_validate_every() || job.script().has_plateau_metric();
}

// Whether the model depends on a v1::Preprocessing, which its training data may give.
inline bool LearnsPreprocessing(const v1::Job& job) {
  return !job.data().train().path().empty() || job.data().standardize();
}

}  // namespace accrual

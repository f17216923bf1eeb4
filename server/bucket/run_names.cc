#include "server/bucket/run_names.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "server/output/model_info.h"
#include "server/output/run_folder.h"

namespace accrual {

std::optional<CheckpointName> CheckpointOf(std::string_view name) {
  if (!absl::ConsumePrefix(&name, kCheckpointFolder) || !absl::ConsumePrefix(&name, "/"))
    return std::nullopt;
  return CheckpointName::Parse(name);
}

bool IsRowFile(std::string_view name) {
  return WithoutRowSuffix(name) != name && CheckpointOf(WithoutRowSuffix(name));
}

bool IsUniqueName(std::string_view name) {
  return CheckpointOf(WithoutRowSuffix(name)) || name.starts_with("tensorboard/");
}

std::optional<int> WriterOf(std::string_view name) {
  if (const std::optional<CheckpointName> checkpoint = CheckpointOf(WithoutRowSuffix(name)))
    return checkpoint->shard;
  const std::string_view first = name.substr(0, name.find('/'));
  if (first == kCheckpointFolder) {
    int shard = 0;
    return absl::SimpleAtoi(name.substr(name.rfind('.') + 1), &shard) ? shard : 0;
  }
  const bool ours = first != name ? first == "tensorboard" || first.ends_with("tables")
                                  : name.ends_with(".safetensors") || name == kJobFile ||
                                        name == kMetricsFile || name == kSummaryFile ||
                                        name == kReportFile || name == kModelInfoFile;
  return ours ? std::optional(0) : std::nullopt;
}

}  // namespace accrual

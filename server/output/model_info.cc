#include "server/output/model_info.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/job/job.h"
#include "common/job/preprocessing.h"
#include "server/checkpoint/file.h"
#include "server/checkpoint/store.h"

namespace accrual {
namespace {

// Format 2 adds what stands for a table's gaps and categories, and is written only with those.
constexpr int kFormat = 2;

bool IsNeeded(const v1::Job& job) { return job.model().has_onnx() || LearnsPreprocessing(job); }

// Whether the job's own keys mean something else under another version of the rules.
bool DependsOnVersion(const v1::Data& data) {
  const double least = data.std().empty() ? 1 : std::ranges::min(data.std());
  return !data.classes().empty() ||
         std::ranges::any_of(data.mean(), [&](double mean) { return IsFarFromZero(mean, least); });
}

// A graph is run as it stands, so an edited one must not pass.
uint64_t ChecksumOf(v1::ModelInfo info) {
  info.clear_checksum();
  return Checksum(info.SerializeAsString());
}

v1::ModelInfo MakeInfo(const v1::Job& job, const v1::Graph& graph,
                       const v1::Preprocessing& preprocessing) {
  v1::ModelInfo info;
  info.set_format(preprocessing.fill().empty() ? 1 : kFormat);
  *info.mutable_preprocessing() = preprocessing;
  if (job.model().has_onnx()) *info.mutable_graph() = graph;
  info.set_checksum(ChecksumOf(info));
  return info;
}

}  // namespace

absl::Status WriteModelInfo(Disk& disk, const v1::Job& job, const v1::Graph& graph,
                            const v1::Preprocessing& preprocessing) {
  if (!(IsNeeded(job) || DependsOnVersion(job.data())) || disk.Has(kModelInfoFile))
    return absl::OkStatus();
  std::string text;
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(MakeInfo(job, graph, preprocessing),
                                                              &text, options));
  return disk.Write(kModelInfoFile, {text});
}

std::optional<v1::Preprocessing> StoredPreprocessing(const Disk& disk) {
  const std::optional<v1::Manifest> manifest =
      CheckpointStore(disk).NewestManifest().value_or(std::nullopt);
  if (!manifest) return std::nullopt;
  return manifest->record().preprocessing();
}

absl::StatusOr<v1::ModelInfo> ReadModelInfo(const Disk& disk, const v1::Job& job) {
  v1::ModelInfo info;
  // Runs of version 0 wrote no file for such keys.
  const bool depends = DependsOnVersion(job.data());
  if (!IsNeeded(job) && !(depends && disk.Has(kModelInfoFile))) {
    info.mutable_preprocessing()->set_version(
        depends ? StoredPreprocessing(disk).value_or(v1::Preprocessing()).version()
                : kPreprocessingVersion);
    *info.mutable_preprocessing()->mutable_classes() = job.data().classes();
    return info;
  }
  if (!disk.Has(kModelInfoFile)) {
    ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest,
                     CheckpointStore(disk).NewestManifest());
    if (manifest) return MakeInfo(job, manifest->graph(), manifest->record().preprocessing());
    return BadInput(disk.PathOf(kModelInfoFile), " is missing; copy it from the run's folder");
  }
  ASSIGN_OR_RETURN(const Bytes file, disk.Read(kModelInfoFile));
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const bool parsed = google::protobuf::util::JsonStringToMessage(file.view, &info, options).ok();
  if (parsed &&
      (info.format() > kFormat || info.preprocessing().version() > kPreprocessingVersion)) {
    return BadInput(disk.PathOf(kModelInfoFile), " is from a later release; upgrade accrual");
  }
  if (parsed && info.checksum() == ChecksumOf(info) && info.has_graph() == job.model().has_onnx())
    return info;
  return BadInput(disk.PathOf(kModelInfoFile),
                  " is damaged or was edited; copy it again, or remove ",
                  "it, so that the run's checkpoint is read instead");
}

}  // namespace accrual

#include "cli/flags/job_flags.h"

#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "common/tensor/shape.h"
#include "model/job_graph.h"
#include "server/bucket/open_folder.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

absl::StatusOr<JobFile> Load(const JobFlags& flags) {
  if (flags.path.empty()) return JobFromScript(flags.overrides);
  const std::filesystem::path path = flags.path;
  if (!IsBucket(path)) return LoadJob(path, flags.overrides);
  // `train` restarts a server from a run's own file, which names the folder of its paths.
  const std::unique_ptr<Disk> disk = OpenFolder(path.parent_path(), {});
  ASSIGN_OR_RETURN(const Bytes text, disk->Read(path.filename().string()));
  if (!text.view.starts_with(kJobHeader)) {
    return BadInput(path.string(), ": only a run's own ", kJobFile,
                    " can be read from a bucket; copy this one to a local folder");
  }
  return ParseJob(std::string(text.view), path, flags.overrides);
}

}  // namespace

void JobFlags::AddTo(CLI::App& app, bool needs_path) {
  app.add_option("JOB", path,
                 needs_path ? "The job's YAML file"
                            : "The job's YAML file; without one, a PyTorch script brings the job")
      ->required(needs_path);
  app.add_option("--set", overrides, "Changes a key of the job; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

absl::StatusOr<CheckedJob> LoadAndCheck(const JobFlags& flags, bool skip_onnx) {
  CheckedJob job;
  ASSIGN_OR_RETURN(job.file, Load(flags));
  if (!IsExternal(job.file.job) && !FollowsColumns(job.file.job) &&
      (!skip_onnx || !job.file.job.model().has_onnx())) {
    ASSIGN_OR_RETURN(job.graph, BuildGraph(job.file, &job.file.warnings));
  }
  if (job.file.incomplete) return job;  // Whoever completes it gets its warnings.
  for (const std::string& warning : job.file.warnings) spdlog::warn("{}", Printable(warning));
  return job;
}

absl::Status FollowColumns(const v1::Preprocessing& columns, CheckedJob& job) {
  if (!FollowsColumns(job.file.job)) return absl::OkStatus();
  std::vector<std::string> warnings;
  ASSIGN_OR_RETURN(job.graph, BuildGraph(job.file, columns, &warnings));
  for (const std::string& warning : warnings) spdlog::warn("{}", Printable(warning));
  return absl::OkStatus();
}

std::string DescribeJob(const v1::Job& job, const v1::Graph& graph) {
  int64_t parameters = 0;
  int64_t frozen = 0;
  for (const v1::Parameter& tensor : graph.parameters()) {
    if (tensor.kind() != v1::Parameter::WEIGHT) continue;
    parameters += ElementCount(tensor.shape());
    if (tensor.frozen()) frozen += ElementCount(tensor.shape());
  }
  const v1::Training& training = job.training();
  std::string model =
      IsExternal(job) ? "an external model" : FormatCount(parameters) + " parameters";
  if (!IsExternal(job) && graph.nodes().empty()) model = "a model that follows from its table";
  if (frozen > 0) absl::StrAppend(&model, ", ", FormatCount(frozen), " of them frozen");
  if (!graph.tables().empty()) absl::StrAppend(&model, " and ", graph.tables_size(), " table(s)");
  const std::string text =
      absl::StrCat(Printable(job.name()), ": ", model, "; ",
                   training.consistency() == v1::Training::BSP ? "bsp" : "asp", "; ");
  if (!training.has_slots()) return absl::StrCat(text, "batch ", training.batch_size(), " a slot");
  return absl::StrCat(text, "global batch ", int64_t{training.slots()} * training.batch_size(),
                      " (", training.slots(), training.slots() == 1 ? " slot x " : " slots x ",
                      training.batch_size(), ")");
}

}  // namespace accrual

#include "cli/flags/starting_point.h"

#include <absl/strings/str_join.h>
#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "common/job/tables.h"
#include "model/initial_weights.h"
#include "model/job_graph.h"
#include "server/bucket/open_folder.h"
#include "server/checkpoint/constants.h"
#include "server/checkpoint/store.h"
#include "server/leader/run_start.h"
#include "server/output/model_info.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

using google::protobuf::util::MessageDifferencer;

void DefaultSlots(int slots, v1::Job& job) {
  if (!job.training().has_slots()) job.mutable_training()->set_slots(slots);
}

std::string DataPaths(const v1::Job& job) {
  const std::filesystem::path root = std::filesystem::path(job.folder()) / job.data().root();
  std::vector<std::string> files;
  for (const auto* split : {&job.data().train(), &job.data().validation()}) {
    for (const auto* list : {&split->features(), &split->labels(), &split->path()}) {
      files.insert(files.end(), list->begin(), list->end());
    }
  }
  return absl::StrCat(root.string(), " (", absl::StrJoin(files, ", "), ")");
}

// Whether the job's graph, under this reading of its ONNX file, is that of a stored run.
using Fits = std::function<bool(OnnxReading)>;

// Builds the graph of `model.onnx`: strictly, unless only the other reading fits. Returns whether
// either did.
absl::StatusOr<bool> ReadOnnx(CheckedJob& job, const Fits& fits) {
  std::vector<std::string> warnings;
  const absl::StatusOr<v1::Graph> strict = BuildGraph(job.file, &warnings);
  job.graph = strict.value_or(v1::Graph());
  const bool fitted = strict.ok() && fits(OnnxReading::kStrict);
  if (!fitted) {
    const absl::StatusOr<v1::Graph> lenient = BuildGraph(job.file, nullptr, OnnxReading::kLenient);
    job.graph = lenient.value_or(v1::Graph());
    if (lenient.ok() && fits(OnnxReading::kLenient)) {
      spdlog::warn("this run keeps the model that an earlier release made of model.onnx; {}",
                   strict.ok()
                       ? "a new run would follow the file's casts, modes and fixed tensors"
                       : "a new run would be refused: " + Printable(strict.status().message()));
      return true;
    }
    ASSIGN_OR_RETURN(job.graph, strict);
  }
  for (const std::string& warning : warnings) spdlog::warn("{}", Printable(warning));
  return fitted;
}

absl::Status ReadAnyOnnx(CheckedJob& job, const Fits& fits) {
  return job.file.job.model().has_onnx() ? ReadOnnx(job, fits).status() : absl::OkStatus();
}

// model.init and model.onnx may move, but not change.
absl::Status CheckSameModelFiles(const Disk& disk, const v1::Job& stored, CheckedJob& job) {
  const v1::Model& model = job.file.job.model();
  const bool init_moved = model.init() != stored.model().init();
  absl::Status unreadable;
  const auto same_weights = [&](OnnxReading reading) {
    if (!init_moved && model.onnx() == stored.model().onnx()) return true;
    const absl::StatusOr<HostBuffer> weights = InitialWeights(job.file, job.graph, reading);
    const auto manifest = CheckpointStore(disk).NewestManifest();
    unreadable = weights.ok() ? manifest.status() : weights.status();
    return unreadable.ok() && manifest->value_or(v1::Manifest()).record().init_fingerprint() ==
                                  Checksum(weights->bytes());
  };
  bool same = false;
  if (model.has_onnx()) {
    ASSIGN_OR_RETURN(const v1::ModelInfo info, ReadModelInfo(disk, stored));
    ASSIGN_OR_RETURN(same, ReadOnnx(job, [&](OnnxReading reading) {
                       return MessageDifferencer::Equals(info.graph(), job.graph) &&
                              same_weights(reading);
                     }));
  } else {
    same = same_weights(OnnxReading::kStrict);
  }
  if (same) return absl::OkStatus();
  RETURN_IF_ERROR(unreadable);
  if (init_moved)
    return DifferentJob(
        disk, {absl::StrCat("model.init: ", stored.model().init(), " -> ", model.init())});
  return DifferentJob(disk, {absl::StrCat("model.onnx: ", model.onnx(), " has other content")});
}

absl::StatusOr<StartingPoint> Continue(const Disk& disk, const StoredRun& stored,
                                       CheckedJob& checked) {
  v1::Job& job = checked.file.job;
  DefaultSlots(stored.job.training().slots(), job);
  RETURN_IF_ERROR(CheckSameJob(disk, stored.job, job));
  if (FollowsColumns(job)) {
    ASSIGN_OR_RETURN(const v1::ModelInfo info, ReadModelInfo(disk, stored.job));
    RETURN_IF_ERROR(FollowColumns(info.preprocessing(), checked));
  }
  RETURN_IF_ERROR(CheckSameModelFiles(disk, stored.job, checked));
  if (!stored.finished || Extends(job, stored.job)) {
    return StartingPoint{};
  }
  // The run has finished, so no worker will compare the data's fingerprint.
  if (!IsExternal(job) && DataPaths(stored.job) != DataPaths(job)) {
    spdlog::warn(
        "the model in {} was made from the data in {}, not {}; if that differs, choose another "
        "folder with --out, or replace it with --overwrite",
        Printable(disk.PathOf("")), Printable(DataPaths(stored.job)), Printable(DataPaths(job)));
  }
  return StartingPoint{.finished = true};
}

absl::StatusOr<StartingPoint> LoadOtherRun(const ServingFlags& flags, const Disk& own,
                                           CheckedJob& job) {
  const std::unique_ptr<Disk> disk = OpenFolder(flags.resume_from, flags.bucket);
  if (!disk->Has(kCheckpointFolder)) {
    RETURN_IF_ERROR(disk->failure());
    return BadInput(flags.resume_from.string(), " has no checkpoints; name a run's output folder");
  }
  if (std::error_code ignored;
      disk->PathOf("") == own.PathOf("") ||
      std::filesystem::equivalent(flags.resume_from, own.PathOf(""), ignored)) {
    return BadInput("it names the output folder itself; choose a new one with --out");
  }
  ASSIGN_OR_RETURN(Checkpoint other, CheckpointStore(*disk).LoadNewestWhole());
  DefaultSlots(other.manifest.job().training().slots(), job.file.job);
  // What is frozen may change, so only the layers are compared.
  RETURN_IF_ERROR(ReadAnyOnnx(job, [&](OnnxReading) {
    return std::ranges::equal(other.manifest.graph().nodes(), job.graph.nodes(),
                              MessageDifferencer::Equals);
  }));
  RETURN_IF_ERROR(FollowColumns(other.manifest.record().preprocessing(), job));
  RETURN_IF_ERROR(CheckCanResumeFrom(other, job.file.job, job.graph));
  spdlog::info("starting from update {} of the run in {}",
               FormatCount(other.manifest.position().version()),
               Printable(flags.resume_from.string()));
  ASSIGN_OR_RETURN(Bytes constants, ReadConstants(*disk, other.manifest.graph()));
  return StartingPoint{.constants = std::move(constants), .origin = std::move(other)};
}

// The tables beside the file of `model.init`.
absl::Status VisitInitialRows(const JobFile& file, const v1::Graph& graph, RowBlockSink visit) {
  ASSIGN_OR_RETURN(const auto path, ExpandPath(file.job.model().init(), file.job.folder()));
  const std::unique_ptr<Disk> disk = OpenForModel(path.parent_path(), path.filename(), {});
  const absl::StatusOr<std::set<int>> found =
      VisitTables(*disk, graph, path.filename().string(), visit);
  RETURN_IF_ERROR(disk->failure());
  if (absl::IsInvalidArgument(found.status())) {
    return BadInput(file.locations.Describe("model.init"), ": ", found.status().message(),
                    ". To start with empty tables, name ", graph.tables(0).name(),
                    " in model.init_except");
  }
  for (int i = 0; found.ok() && i < graph.tables_size(); ++i) {
    if (found->contains(i)) continue;
    spdlog::warn("model.init has no rows of {}, which starts empty",
                 DescribeTable(graph.tables(i)));
  }
  return found.status();
}

}  // namespace

absl::StatusOr<Checkpoint> InitialModel(const CheckedJob& job) {
  ASSIGN_OR_RETURN(HostBuffer weights, InitialWeights(job.file, job.graph));
  Checkpoint initial = FromWeights(std::move(weights));
  if (job.graph.tables().empty() || !job.file.job.model().has_init()) return initial;
  ASSIGN_OR_RETURN(const std::vector<bool> skipped, SkippedByInit(job.file, job.graph));
  // All tables are of one layer.
  if (!skipped.back()) initial.more_rows = std::bind_front(VisitInitialRows, job.file, job.graph);
  return initial;
}

absl::Status CheckInitialModel(const CheckedJob& job) {
  ASSIGN_OR_RETURN(const Checkpoint initial, InitialModel(job));
  if (!initial.more_rows) return absl::OkStatus();
  return initial.more_rows([](const RowBlocks&) { return absl::OkStatus(); });
}

absl::StatusOr<StartingPoint> FindStartingPoint(const ServingFlags& flags, const Disk& disk,
                                                int default_slots, CheckedJob& job) {
  RETURN_IF_ERROR(CheckNoOwnFiles(disk));
  if (!flags.overwrite) {
    ASSIGN_OR_RETURN(const std::optional<StoredRun> stored, FindStoredRun(disk));
    if (stored && !flags.resume_from.empty()) {
      spdlog::warn("{} has a run of its own, which goes before --resume-from",
                   Printable(disk.PathOf("")));
    }
    if (stored) return Continue(disk, *stored, job);
  }
  if (!flags.resume_from.empty()) return Annotate(LoadOtherRun(flags, disk, job), "--resume-from");
  DefaultSlots(default_slots, job.file.job);
  if (IsExternal(job.file.job) || FollowsColumns(job.file.job))
    return StartingPoint{.origin = Checkpoint{}};
  RETURN_IF_ERROR(
      ReadAnyOnnx(job, [](OnnxReading reading) { return reading == OnnxReading::kStrict; }));
  ASSIGN_OR_RETURN(Checkpoint initial, InitialModel(job));
  return StartingPoint{.origin = std::move(initial)};
}

}  // namespace accrual

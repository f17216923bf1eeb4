#include "cli/runs/trained_model.h"

#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <numeric>
#include <ranges>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/tensor/safetensors.h"
#include "model/job_graph.h"
#include "server/bucket/open_folder.h"
#include "server/checkpoint/constants.h"
#include "server/checkpoint/store.h"
#include "server/output/model_info.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"
#include "server/table/table_store.h"

namespace accrual {
namespace {

absl::StatusOr<Checkpoint> CheckpointOfUpdate(const Disk& disk, int64_t update) {
  CheckpointStore store(disk);
  ASSIGN_OR_RETURN(const CheckpointNames names, store.ListAll());
  std::set<int64_t> updates;
  // After a rollback, an update may have several checkpoints. The latest incarnation's is used.
  for (const CheckpointName& name : std::views::reverse(names)) {
    updates.insert(name.id.version);
    if (name.id.version != update) continue;
    if (!HasAllShards(names, name)) {
      return BadInput(disk.PathOf(kCheckpointFolder), " has not every shard's file of update ",
                      update, "; copy all ", name.shards, " into it, or choose another update");
    }
    absl::StatusOr<Checkpoint> checkpoint = store.LoadWhole(name);
    if (!absl::IsDataLoss(checkpoint.status())) return checkpoint;
    return BadInput(checkpoint.status().message(), "; choose another update");
  }
  if (updates.empty()) return BadInput(disk.PathOf(kCheckpointFolder), " holds no checkpoint");
  return BadInput(disk.PathOf(kCheckpointFolder), " has no checkpoint of update ", update,
                  "; choose one of ", absl::StrJoin(updates, ", "));
}

// The file of the weights that the flags choose; empty if they are in a checkpoint.
absl::StatusOr<std::string_view> ChosenFile(const ModelFlags& flags, const Disk& disk) {
  if (flags.best && !disk.Has(kBestModelFile)) {
    return BadInput(disk.PathOf(kBestModelFile),
                    " is missing: no epoch was validated; leave out --best");
  }
  if (flags.best) return kBestModelFile;
  return !flags.checkpoint && disk.Has(kModelFile) ? kModelFile : std::string_view();
}

absl::StatusOr<Checkpoint> ChosenCheckpoint(const ModelFlags& flags, const Disk& disk) {
  ASSIGN_OR_RETURN(Checkpoint checkpoint, flags.checkpoint
                                              ? CheckpointOfUpdate(disk, *flags.checkpoint)
                                              : Annotate(CheckpointStore(disk).LoadNewestWhole(),
                                                         "the run has not finished"));
  if (disk.Has(kJobFile)) {
    ASSIGN_OR_RETURN(const JobFile file, LoadStoredJob(disk));
    RETURN_IF_ERROR(CheckSameJob(disk, checkpoint.manifest.job(), file.job));
  }
  if (!flags.checkpoint) {
    spdlog::info("the run has not finished; using its checkpoint of update {}",
                 FormatCount(checkpoint.manifest.position().version()));
  }
  return checkpoint;
}

absl::StatusOr<TrainedModel> LoadModel(const ModelFlags& flags, const Disk& disk) {
  ASSIGN_OR_RETURN(const JobFile file, LoadStoredJob(disk));
  if (IsExternal(file.job)) {
    return BadInput(flags.folder.string(),
                    ": its model is external, so only your program can run it; ",
                    "`accrual export DIR FILE.safetensors` writes its weights for load_state_dict");
  }
  ASSIGN_OR_RETURN(const v1::ModelInfo info, ReadModelInfo(disk, file.job));
  TrainedModel model{file.job, info.graph(), info.preprocessing(), {}};
  if (!info.has_graph()) {
    ASSIGN_OR_RETURN(model.graph, BuildGraph(file, model.preprocessing));
  }
  ASSIGN_OR_RETURN(const std::string_view name, ChosenFile(flags, disk));
  if (name.empty()) {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, ChosenCheckpoint(flags, disk));
    model.weights = checkpoint.buffers.front();
    ASSIGN_OR_RETURN(model.tables, RowsOf(checkpoint.manifest, checkpoint.rows));
  } else {
    ASSIGN_OR_RETURN(model.weights, LoadWeights(disk, name, model.graph));
    if (HasTableFiles(model.graph)) {
      ASSIGN_OR_RETURN(model.tables, ReadTables(disk, model.graph, name, model.weights));
    }
  }
  return model;
}

absl::Status CopyModel(const Disk& disk, std::string_view name, Disk& out,
                       const std::string& out_name) {
  ASSIGN_OR_RETURN(const Bytes bytes, disk.Read(name));
  const absl::StatusOr<WeightsFile> weights = CheckWeightsFile(bytes.view);
  RETURN_IF_ERROR(Annotate(weights.status(), disk.PathOf(name)));
  const auto manifest = CheckpointStore(disk).NewestManifest().value_or(std::nullopt);
  if (manifest ? HasTableFiles(manifest->graph()) : UpdateOfTables(disk, name).has_value()) {
    // A script's tensors may have been laid out otherwise when the file was written.
    if (manifest && !IsExternal(manifest->job()))
      RETURN_IF_ERROR(CheckTablesBelong(disk, manifest->graph(), name, *weights));
    RETURN_IF_ERROR(CopyTables(disk, name, out, out_name));
  }
  RETURN_IF_ERROR(disk.failure());
  return out.Write(out_name, {bytes.view});
}

absl::Status SaveModel(const ModelFlags& flags, const Disk& disk, Disk& out,
                       const std::string& out_name) {
  // Checkpoints are enough: their manifest describes the tensors.
  if (!disk.Has(kCheckpointFolder)) RETURN_IF_ERROR(LoadStoredJob(disk).status());
  ASSIGN_OR_RETURN(const std::string_view name, ChosenFile(flags, disk));
  if (!name.empty()) return DamageAsBadInput(CopyModel(disk, name, out, out_name));
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, ChosenCheckpoint(flags, disk));
  const v1::Graph& graph = checkpoint.manifest.graph();
  ASSIGN_OR_RETURN(const RowSet tables, RowsOf(checkpoint.manifest, checkpoint.rows));
  const v1::Graph whole = WithTableTensors(graph);
  const HostBuffer weights = WidenWeights(whole, checkpoint.buffers.front());
  for (const auto& [index, rows] : tables) {
    if (whole.tables(index).has_tensor()) FillTensor(whole.tables(index), rows, weights);
  }
  if (HasTableFiles(graph)) {
    RETURN_IF_ERROR(WriteTables(out, graph, out_name, checkpoint.manifest.position().version(),
                                weights, tables));
  }
  ASSIGN_OR_RETURN(const Bytes constants, ReadConstants(disk, graph));
  return SaveWeights(out, out_name, whole, weights, constants.view);
}

}  // namespace

void ModelFlags::AddTo(CLI::App& app) {
  app.add_option("DIR", folder, "A run's output folder")->required();
  app.add_flag("--best", best, "Uses the best validated version instead of the last");
  AddBucketFlags(app, bucket);
}

absl::StatusOr<TrainedModel> LoadTrainedModel(const ModelFlags& flags) {
  const std::unique_ptr<Disk> disk = OpenFolder(flags.folder, flags.bucket);
  absl::StatusOr<TrainedModel> model = LoadModel(flags, *disk);
  RETURN_IF_ERROR(disk->failure());
  return model;
}

absl::Status SaveTrainedWeights(const ModelFlags& flags, const std::filesystem::path& file) {
  const std::unique_ptr<Disk> disk = OpenFolder(flags.folder, flags.bucket);
  const std::unique_ptr<Disk> out = OpenDisk(file.has_parent_path() ? file.parent_path() : ".");
  absl::Status saved = SaveModel(flags, *disk, *out, file.filename().string());
  RETURN_IF_ERROR(disk->failure());
  return saved;
}

absl::Status RunOverDataset(const ModelFlags& flags, const TrainedModel& model,
                            const Dataset& dataset,
                            const std::function<absl::Status(Replica&, Buffer&)>& pass) {
  ASSIGN_OR_RETURN(const Hardware hardware,
                   OpenHardware(flags.device, {.lanes = 1, .one_gpu = true}));
  Device& device = *hardware.devices.front();
  RETURN_IF_ERROR(device.BindThread());
  std::vector<uint32_t> rows(dataset.rows());
  std::iota(rows.begin(), rows.end(), 0);
  BufferCache cache(device, hardware.cache);
  Replica replica(model.job, model.graph, {&dataset}, device, cache, {}, {},
                  SourceOf(model.graph, model.tables));
  Buffer weights(cache, model.weights.span().size_bytes());
  RETURN_IF_ERROR(weights.Borrow(model.weights.data(), weights.capacity()));
  RETURN_IF_ERROR(replica.Prepare(dataset, {rows}));
  return pass(replica, weights);
}

}  // namespace accrual

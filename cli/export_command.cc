#include <spdlog/spdlog.h>

#include "cli/command.h"
#include "cli/runs/trained_model.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "model/onnx/export.h"
#include "server/bucket/open_folder.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

struct Flags {
  ModelFlags model;
  std::filesystem::path file;
  bool overwrite = false;
};

// An existing file is probably the ONNX model that the job started from, which must not be lost.
absl::Status CheckReplaceable(const std::filesystem::path& path, const v1::Job& job) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  const auto source = ExpandPath(job.model().onnx(), job.folder());
  const bool is_source = source.ok() && std::filesystem::equivalent(path, *source, ignored);
  if (file.view.empty() || (IsOwnExport(file.view) && !is_source)) return absl::OkStatus();
  return BadInput(path.string(), " is your own file; choose another name, or add --overwrite");
}

absl::Status ExportWeights(const Flags& flags) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::absolute(flags.file, ignored);
  // Later commands would take it for the run's result.
  if ((file.filename() == kModelFile || file.filename() == kBestModelFile) &&
      std::filesystem::equivalent(file.parent_path(), flags.model.folder, ignored)) {
    return BadInput(flags.file.string(), " is for the run itself to write; choose another name");
  }
  if (!flags.overwrite && std::filesystem::exists(file, ignored)) {
    return BadInput(flags.file.string(), " exists; choose another name, or add --overwrite");
  }
  return SaveTrainedWeights(flags.model, flags.file);
}

absl::Status Run(const Flags& flags) {
  if (IsBucket(flags.file))
    return BadInput("FILE must be local; export it here, and then copy it to the bucket");
  if (flags.file.extension() == ".safetensors") return ExportWeights(flags);
  ASSIGN_OR_RETURN(const TrainedModel model, LoadTrainedModel(flags.model));
  if (!flags.overwrite) RETURN_IF_ERROR(CheckReplaceable(flags.file, model.job));
  const std::vector<double> offsets = OffsetsOf(model.job.data(), model.preprocessing);
  const std::string weights_file = flags.file.filename().string() + ".weights";
  ASSIGN_OR_RETURN(const ExportedModel exported,
                   ExportOnnx(model.graph, model.weights,
                              {.name = model.job.name(),
                               .scalings = ScalingsOf(model.job.data(), model.preprocessing),
                               .offsets = offsets,
                               .preprocessing = model.preprocessing,
                               .tables = model.tables,
                               .external_file = weights_file}));
  if (!offsets.empty()) {
    spdlog::info("its input is float64, since float32 would lose the digits of its large numbers");
  }
  if (exported.external) {
    const std::filesystem::path path = flags.file.parent_path() / weights_file;
    RETURN_IF_ERROR(WriteThrough(path, model.weights.bytes()));
    spdlog::info("the weights are in {}; keep the two files together", Printable(path.string()));
  }
  return WriteThrough(flags.file, exported.file);
}

}  // namespace

Command AddExport(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("export", "Writes a run's model as ONNX, or its weights as safetensors");
  flags->model.AddTo(*command);
  command
      ->add_option("FILE", flags->file,
                   "The file to write, such as model.onnx or weights.safetensors")
      ->required();
  command->add_option("--checkpoint", flags->model.checkpoint, "Uses the checkpoint of this update")
      ->type_name("UPDATE")
      ->excludes("--best");
  command->add_flag("--overwrite", flags->overwrite, "Replaces a file that is not an ONNX export");
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual

#include "cli/trained_model.h"

#include <numeric>

#include "cli/open_hardware.h"
#include "common/safetensors.h"
#include "common/status.h"
#include "server/run_folder.h"
#include "worker/model/graph_builder.h"

namespace accrual {

void ModelFlags::AddTo(CLI::App& app) {
  app.add_option("DIR", folder, "A run's output folder")->required();
  app.add_flag("--best", best, "Uses the best validated version instead of the last");
  device.AddTo(app);
}

absl::StatusOr<TrainedModel> LoadTrainedModel(const ModelFlags& flags) {
  ASSIGN_OR_RETURN(const JobFile file, LoadStoredJob(flags.folder));
  const std::filesystem::path path = flags.folder / (flags.best ? kBestModelFile : kModelFile);
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return BadInput(path.string(), " is missing: ",
                    flags.best ? "no epoch was validated; leave out --best"
                               : "the run did not finish; --best uses its best validated version");
  }
  TrainedModel model{file.job, {}, {}};
  ASSIGN_OR_RETURN(model.graph, BuildGraph(file));
  ASSIGN_OR_RETURN(model.weights, LoadWeights(path, model.graph));
  return model;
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
  Replica replica(model.job, model.graph, {&dataset}, device, cache);
  Buffer weights(cache, model.weights.span().size_bytes());
  RETURN_IF_ERROR(weights.Borrow(model.weights.data(), weights.capacity()));
  RETURN_IF_ERROR(replica.Prepare(dataset, rows));
  return pass(replica, weights);
}

}  // namespace accrual

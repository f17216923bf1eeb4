#include <absl/strings/str_replace.h>

#include "cli/command.h"
#include "cli/device_flags.h"
#include "cli/job_flags.h"
#include "cli/serving_flags.h"
#include "cli/supervisor.h"
#include "common/status.h"
#include "server/layout.h"

namespace accrual {
namespace {

struct Flags {
  JobFlags job;
  DeviceFlags device;
  ServingFlags serving;
  int workers = 2;
  int servers = 1;
  int max_restarts = 3;
  std::optional<int> lanes;
  std::optional<std::filesystem::path> data_root;
};

absl::Status Run(const Flags& flags, Console& console) {
  std::vector<std::string> server = flags.serving.FolderArguments();
  for (const std::string& value : flags.job.overrides) server.push_back("--set=" + value);
  if (flags.data_root) {
    // Through the job, so that the run's folder remembers it. Quoted for YAML.
    std::error_code ignored;
    const std::string root = std::filesystem::absolute(*flags.data_root, ignored);
    server.push_back(
        absl::StrCat("--set=data.root='", absl::StrReplaceAll(root, {{"'", "''"}}), "'"));
  }
  server.insert(server.end(), {"--", flags.job.path});

  std::vector<std::vector<std::string>> workers(flags.workers, flags.device.ToArguments());
  for (int i = 0; i < flags.workers; ++i) {
    workers[i].insert(workers[i].end(),
                      {absl::StrCat("--index=", i), absl::StrCat("--of=", flags.workers)});
    if (flags.lanes) workers[i].push_back(absl::StrCat("--lanes=", *flags.lanes));
  }
  return Supervise({.servers = flags.servers,
                    .every_server = {absl::StrCat("--lease=", flags.serving.lease_seconds)},
                    .first_start = server,
                    .workers = workers,
                    .max_restarts = flags.max_restarts},
                   console);
}

}  // namespace

Command AddTrain(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("train", "Trains a job with servers and workers on this host");
  flags->job.AddTo(*command);
  command
      ->add_option("--workers", flags->workers,
                   "Worker processes, and the default of training.slots")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  command->add_option("--servers", flags->servers, "Server processes, which share the model")
      ->check(CLI::Range(1, kMaxShards))
      ->capture_default_str();
  command->add_option("--max-restarts", flags->max_restarts, "How often each process is replaced")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str();
  flags->serving.AddTo(*command);
  flags->device.AddTo(*command);
  command
      ->add_option("--lanes", flags->lanes,
                   "Assignments at once in a worker (default: its share of the cores)")
      ->check(CLI::Range(1, 4096));
  AddDataRootFlag(*command, flags->data_root);
  return {command, [flags](Console& console) { return Run(*flags, console); }};
}

}  // namespace accrual

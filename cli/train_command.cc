#include <absl/strings/str_replace.h>

#include "cli/command.h"
#include "cli/device_flags.h"
#include "cli/job_flags.h"
#include "cli/supervisor.h"
#include "common/status.h"

namespace accrual {
namespace {

struct Flags {
  JobFlags job;
  DeviceFlags device;
  int workers = 2;
  int servers = 1;
  std::optional<int> lanes;
  std::optional<std::filesystem::path> data_root;
  std::string out;
  bool overwrite = false;
};

absl::Status Run(const Flags& flags, Console& console) {
  if (flags.servers != 1) return BadInput("--servers: this release runs one server; leave it out");
  std::vector<std::string> server = flags.job.overrides;
  for (std::string& value : server) value.insert(0, "--set=");
  if (flags.data_root) {
    // Through the job, so that the run's folder remembers it. Quoted for YAML.
    std::error_code ignored;
    const std::string root = std::filesystem::absolute(*flags.data_root, ignored);
    server.push_back(
        absl::StrCat("--set=data.root='", absl::StrReplaceAll(root, {{"'", "''"}}), "'"));
  }
  if (!flags.out.empty()) server.push_back("--out=" + flags.out);
  if (flags.overwrite) server.emplace_back("--overwrite");
  server.insert(server.end(), {"--", flags.job.path});

  std::vector<std::vector<std::string>> workers(flags.workers, flags.device.ToArguments());
  for (int i = 0; i < flags.workers; ++i) {
    workers[i].insert(workers[i].end(),
                      {absl::StrCat("--index=", i), absl::StrCat("--of=", flags.workers)});
    if (flags.lanes) workers[i].push_back(absl::StrCat("--lanes=", *flags.lanes));
  }
  return Supervise(server, workers, console);
}

}  // namespace

Command AddTrain(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("train", "Trains a job with a server and workers on this host");
  flags->job.AddTo(*command);
  command
      ->add_option("--workers", flags->workers,
                   "Worker processes, and the default of training.slots")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  command->add_option("--servers", flags->servers, "Server processes; must be 1");
  command->add_option("--out", flags->out, "The output folder (default: runs/NAME)")
      ->type_name("DIR");
  command->add_flag("--overwrite", flags->overwrite, "Replaces the run in the output folder");
  flags->device.AddTo(*command);
  command
      ->add_option("--lanes", flags->lanes,
                   "Assignments at once in a worker (default: its share of the cores)")
      ->check(CLI::Range(1, 4096));
  AddDataRootFlag(*command, flags->data_root);
  return {command, [flags](Console& console) { return Run(*flags, console); }};
}

}  // namespace accrual

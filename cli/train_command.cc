#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include <cerrno>
#include <cstdlib>

#include "cli/command.h"
#include "cli/flags/credential_flags.h"
#include "cli/flags/device_flags.h"
#include "cli/flags/job_flags.h"
#include "cli/flags/server_flags.h"
#include "common/base/status.h"
#include "common/store/object_url.h"
#include "launcher/supervisor.h"
#include "server/bucket/open_folder.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

struct Flags {
  JobFlags job;
  DeviceFlags device;
  ServingFlags serving;
  CredentialFlags credentials;
  int workers = 2;
  int servers = 1;
  int standbys = 0;
  int max_restarts = 3;
  std::optional<int> lanes;
  std::optional<std::filesystem::path> data_root;
  std::vector<std::string> command;
  bool separated = false;  // By `--`.
};

// Through the environment, which other users of the host cannot read.
absl::Status GiveChildrenAToken(const CredentialFlags& flags) {
  ASSIGN_OR_RETURN(std::string token, LoadToken(flags));
  ASSIGN_OR_RETURN(token, TokenOrDefault(flags, token));
  if (setenv(kTokenVariable, token.c_str(), /*replace=*/1) == 0 &&
      setenv("ACCRUAL_INSECURE", flags.insecure ? "true" : "false", /*replace=*/1) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "cannot pass on the token");
}

// Passes on the flags that mean something to the user's program.
absl::Status PrepareCommand(const Flags& flags, bool threads_given) {
  DeviceFlags plain;
  plain.threads = flags.device.threads;
  if (flags.device.ToArguments() != plain.ToArguments() || flags.lanes) {
    spdlog::warn(
        "your program chooses its own device, so --device, --lanes and the flags for GPUs are "
        "ignored");
  }
  const std::string threads = absl::StrCat(plain.threads);
  const std::string hang_timeout = absl::StrCat(flags.serving.hang_timeout);
  if (setenv("OMP_NUM_THREADS", threads.c_str(), /*replace=*/threads_given ? 1 : 0) != 0 ||
      setenv("ACCRUAL_DEFAULT_SLOTS", absl::StrCat(flags.workers).c_str(), /*replace=*/1) != 0 ||
      setenv("ACCRUAL_TRANSPORT", flags.serving.transport.c_str(), /*replace=*/1) != 0 ||
      setenv("ACCRUAL_HANG_TIMEOUT", hang_timeout.c_str(), /*replace=*/1) != 0 ||
      (flags.data_root &&
       setenv("ACCRUAL_DATA_ROOT", flags.data_root->c_str(), /*replace=*/1) != 0)) {
    return absl::ErrnoToStatus(errno, "cannot pass on the flags");
  }
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags, const CLI::App& app, Console& console) {
  if (flags.job.path.empty() && flags.command.empty()) {
    return BadInput(
        "give a job file, or a script as in `-- python train.py`; see `accrual train --help`");
  }
  RETURN_IF_ERROR(GiveChildrenAToken(flags.credentials));
  if (!flags.command.empty()) RETURN_IF_ERROR(PrepareCommand(flags, app.count("--threads") > 0));
  std::vector<std::string> server;
  const ServingFlags& serving = flags.serving;
  if (!serving.out.empty()) server.push_back("--out=" + serving.out.string());
  if (serving.overwrite) server.emplace_back("--overwrite");
  if (!serving.resume_from.empty())
    server.push_back("--resume-from=" + serving.resume_from.string());
  for (const std::string& value : flags.job.overrides) server.push_back("--set=" + value);
  if (flags.data_root && flags.command.empty()) {
    // Through the job, so that the run's folder remembers it. Quoted for YAML.
    std::error_code ignored;
    const std::string root = IsObjectUrl(flags.data_root->native())
                                 ? *flags.data_root
                                 : std::filesystem::absolute(*flags.data_root, ignored);
    server.push_back(
        absl::StrCat("--set=data.root='", absl::StrReplaceAll(root, {{"'", "''"}}), "'"));
  }
  if (!flags.job.path.empty()) server.insert(server.end(), {"--", flags.job.path});

  std::vector<std::vector<std::string>> workers(flags.workers, flags.device.ToArguments());
  for (int i = 0; i < flags.workers; ++i) {
    workers[i].insert(workers[i].end(),
                      {absl::StrCat("--index=", i), absl::StrCat("--of=", flags.workers)});
    if (flags.lanes) workers[i].push_back(absl::StrCat("--lanes=", *flags.lanes));
    if (flags.credentials.insecure) workers[i].emplace_back("--insecure");
  }
  std::vector<std::string> every_server = {absl::StrCat("--lease=", serving.lease_seconds),
                                           absl::StrCat("--hang-timeout=", serving.hang_timeout),
                                           "--transport=" + serving.transport};
  every_server.push_back(absl::StrCat("--store-timeout=", serving.bucket.timeout_seconds));
  if (!serving.bucket.staging.empty())
    every_server.push_back("--staging=" + serving.bucket.staging.string());
  // The servers share this host with each other, and with the workers.
  ASSIGN_OR_RETURN(const size_t table_memory,
                   serving.TableMemory(0.6 / (flags.servers * (1 + flags.standbys))));
  every_server.push_back(absl::StrCat("--table-memory=", table_memory));
  if (flags.credentials.insecure) every_server.emplace_back("--insecure");
  if (!serving.trace.empty()) every_server.push_back("--trace=" + serving.trace.string());
  return Supervise({.servers = flags.servers,
                    .standbys = flags.standbys,
                    .every_server = every_server,
                    .first_start = server,
                    .workers = workers,
                    .command = flags.command,
                    .max_restarts = flags.max_restarts,
                    .store_seconds = IsBucket(serving.out) ? serving.bucket.timeout_seconds : 0,
                    .monitor = serving.monitor},
                   console);
}

}  // namespace

Command AddTrain(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("train", "Trains a job with servers and workers on this host");
  flags->job.AddTo(*command, /*needs_path=*/false);
  command->add_option_function<std::string>(
      "COMMAND",
      [flags](const std::string& program) {
        flags->command.insert(flags->command.begin(), program);
      },
      "After --: the workers' program with its arguments, such as a PyTorch script");
  command
      ->add_option("--workers", flags->workers,
                   "Worker processes, and the default of training.slots")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  command->add_option("--servers", flags->servers, "Server processes, which share the model")
      ->check(CLI::Range(1, kMaxShards))
      ->capture_default_str();
  command
      ->add_option("--standbys", flags->standbys, "For each server, to take over at once: 0 or 1")
      ->check(CLI::Range(0, 1))
      ->capture_default_str();
  command->add_option("--max-restarts", flags->max_restarts, "How often each process is replaced")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str();
  flags->serving.AddTo(*command);
  flags->credentials.AddTokenTo(*command);
  flags->credentials.AddInsecureTo(*command);
  flags->device.AddTo(*command);
  command
      ->add_option("--lanes", flags->lanes,
                   "Assignments at once in a worker (default: its share of the cores)")
      ->check(CLI::Range(1, 4096));
  AddDataRootFlag(*command, flags->data_root);
  const auto run = [flags, command](Console& console) {
    // Without a job file, the word after `--` has taken its place.
    const std::filesystem::path first = flags->job.path;
    if (flags->separated && command->count("COMMAND") == 0 && first.extension() != ".yaml" &&
        first.extension() != ".yml") {
      flags->command.insert(flags->command.begin(), std::exchange(flags->job.path, {}));
    }
    return Run(*flags, *command, console);
  };
  return {command, run, [flags](std::vector<std::string> arguments) {
            flags->command = std::move(arguments);
            flags->separated = true;
          }};
}

}  // namespace accrual

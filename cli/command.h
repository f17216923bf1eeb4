// The commands, one file each.
#pragma once

#include <absl/status/status.h>

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <vector>

namespace accrual {

class Console;

struct Command {
  CLI::App* flags;
  std::function<absl::Status(Console&)> run;
  // If set, receives the arguments that follow `-- PROGRAM`, unparsed. CLI11 would split an
  // argument in brackets.
  std::function<void(std::vector<std::string>)> take_arguments = {};
};

Command AddTrain(CLI::App& app);
Command AddServer(CLI::App& app);
Command AddWorker(CLI::App& app);
Command AddAgent(CLI::App& app);
Command AddStatus(CLI::App& app);
Command AddCredentials(CLI::App& app);
Command AddCheck(CLI::App& app);
Command AddEval(CLI::App& app);
Command AddPredict(CLI::App& app);
Command AddExport(CLI::App& app);
Command AddCompare(CLI::App& app);
Command AddVerify(CLI::App& app);
Command AddDevices(CLI::App& app);

}  // namespace accrual

// The commands, one file each.
#pragma once

#include <absl/status/status.h>

#include <CLI/CLI.hpp>
#include <functional>

namespace accrual {

class Console;

struct Command {
  CLI::App* flags;
  std::function<absl::Status(Console&)> run;
};

Command AddTrain(CLI::App& app);
Command AddServer(CLI::App& app);
Command AddWorker(CLI::App& app);
Command AddStatus(CLI::App& app);
Command AddCheck(CLI::App& app);
Command AddEval(CLI::App& app);
Command AddPredict(CLI::App& app);
Command AddCompare(CLI::App& app);
Command AddDevices(CLI::App& app);

}  // namespace accrual

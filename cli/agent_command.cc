#include <unistd.h>

#include "agent/agent.h"
#include "cli/command.h"
#include "cli/flags/client_flags.h"
#include "common/base/status.h"
#include "launcher/signals.h"

namespace accrual {
namespace {

absl::Status Run(const ClientFlags& flags, bool only_check) {
  ASSIGN_OR_RETURN(const DialOptions dial, flags.LoadDialOptions());
  RETURN_IF_ERROR(SplitAddresses(flags.server.address).status());
  if (only_check) return absl::OkStatus();
  // A scheduler may signal every process of a worker. The script decides what becomes of both.
  CatchStopSignals();
  RunAgent(FileDescriptor(STDIN_FILENO),
           {flags.server, dial, std::chrono::duration<double>(flags.connect_timeout),
            std::bind_front(&ClientFlags::ExitCode, &flags)});
  return absl::OkStatus();
}

}  // namespace

// The Python package starts it, with a socket as its standard input.
Command AddAgent(CLI::App& app) {
  const auto flags = std::make_shared<ClientFlags>();
  CLI::App* command = app.add_subcommand("agent")->group("");
  flags->AddTo(*command);
  const CLI::Option* check = command->add_flag("--check")->group("");
  return {command, [flags, check](Console&) { return Run(*flags, !check->empty()); }};
}

}  // namespace accrual

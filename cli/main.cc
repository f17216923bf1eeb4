#include <absl/log/initialize.h>
#include <malloc.h>

#include <csignal>
#include <iostream>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/exit_code.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace accrual {
namespace {

// gRPC allocates and frees megabytes for every message. Handing them back to the kernel each time
// would halve the speed of a transfer, and with an arena for each thread, each would keep its own.
void KeepFreedMemory() {
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
}

absl::Status Run(int argc, char** argv, Console& console) {
  CLI::App app("Trains models through a parameter server.", "accrual");
  app.set_version_flag("--version", absl::StrCat("accrual ", kRelease));
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = {AddTrain(app),   AddServer(app),  AddWorker(app),
                                         AddStatus(app),  AddCheck(app),   AddEval(app),
                                         AddPredict(app), AddCompare(app), AddDevices(app)};
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const Command& command : commands) names.push_back(command.flags->get_name());
  if (argc > 1 && argv[1][0] != '-' && std::ranges::find(names, argv[1]) == names.end()) {
    return BadInput("unknown command '", argv[1], "'; ", Suggest(argv[1], names));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return absl::OkStatus();
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    return BadInput(error.what(), "; see `accrual ",
                    chosen.empty() ? "" : chosen[0]->get_name() + " ", "--help`");
  }
  for (const Command& command : commands) {
    if (command.flags->parsed()) return command.run(console);
  }
  std::cerr << app.help();
  return BadInput("name a command");
}

int Main(int argc, char** argv) {
  KeepFreedMemory();
  std::signal(SIGXFSZ, SIG_IGN);  // So that `ulimit -f` is reported like a full disk.
  absl::InitializeLog();
  Console console;
  absl::Status status;
  try {
    status = Run(argc, argv, console);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory; use a smaller model or batch");
  }
  if (!std::cout.flush()) status.Update(absl::DataLossError("cannot write to standard output"));
  if (!status.message().empty()) {
    console.WriteLine((absl::IsCancelled(status) ? "" : "error: ") + Printable(status.message()));
  }
  return ExitCodeOf(status);
}

}  // namespace
}  // namespace accrual

// NOLINTNEXTLINE(bugprone-exception-escape): any other exception is a bug, and aborts.
int main(int argc, char** argv) { return accrual::Main(argc, argv); }

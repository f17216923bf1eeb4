#include <absl/log/initialize.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <span>

#include "cli/command.h"
#include "cli/flags/environment.h"
#include "common/base/heap.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/net/tls.h"
#include "launcher/console.h"
#include "launcher/exit_code.h"

namespace accrual {
namespace {

absl::Status Run(int argc, char** argv, Console& console) {
  CLI::App app("Trains models through a parameter server.", "accrual");
  app.set_version_flag("--version", absl::StrCat("accrual ", kRelease));
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = {
      AddTrain(app),  AddServer(app),  AddWorker(app),  AddStatus(app), AddCredentials(app),
      AddCheck(app),  AddEval(app),    AddPredict(app), AddExport(app), AddCompare(app),
      AddVerify(app), AddDevices(app), AddAgent(app)};
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const Command& command : commands) {
    if (!command.flags->get_group().empty()) names.push_back(command.flags->get_name());
    const auto set_format = [&](const std::string& format) {
      if (format == "json") console.UseJson();
    };
    command.flags->add_option_function<std::string>("--log-format", set_format, "Of standard error")
        ->check(CLI::IsMember({"text", "json"}))
        ->default_str("text");
    command.flags->footer(
        "Every flag can come from a variable, as --log-format from ACCRUAL_LOG_FORMAT.");
  }
  if (argc > 1 && argv[1][0] != '-' && app.get_subcommand_no_throw(argv[1]) == nullptr) {
    return BadInput("unknown command '", argv[1], "'; ", Suggest(argv[1], names));
  }
  for (const Command& command : commands) {
    if (!command.take_arguments || argc < 2 || command.flags->get_name() != argv[1]) continue;
    const std::span<char*> words(argv, argc);
    const auto mark = std::ranges::find(words, std::string_view("--"));
    if (words.end() - mark < 2) continue;
    command.take_arguments({mark + 2, words.end()});
    argc -= static_cast<int>(words.end() - mark - 2);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return absl::OkStatus();
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    if (!chosen.empty()) {
      // Parsing may have failed before the callback of --log-format ran.
      ApplyEnvironment(*chosen[0]).IgnoreError();
      if (chosen[0]->get_option("--log-format")->results() == CLI::results_t{"json"})
        console.UseJson();
    }
    return BadInput(error.what(), "; see `accrual ",
                    chosen.empty() ? "" : chosen[0]->get_name() + " ", "--help`");
  }
  for (const Command& command : commands) {
    if (!command.flags->parsed()) continue;
    RETURN_IF_ERROR(ApplyEnvironment(*command.flags));
    return command.run(console);
  }
  std::cerr << app.help();
  return BadInput("name a command");
}

int Main(int argc, char** argv) {
  KeepFreedMemory();
  KeepTlsUntilTheEnd();
  std::signal(SIGXFSZ, SIG_IGN);  // So that `ulimit -f` is reported like a full disk.
  // The system's resolver, which servers use for their own names, and which also reads NSS sources.
  setenv("GRPC_DNS_RESOLVER", "native", /*replace=*/0);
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
    console.Print(absl::IsCancelled(status) ? Console::Level::info : Console::Level::err,
                  Printable(status.message()));
  }
  return ExitCodeOf(status);
}

}  // namespace
}  // namespace accrual

// NOLINTNEXTLINE(bugprone-exception-escape): any other exception is a bug, and aborts.
int main(int argc, char** argv) { return accrual::Main(argc, argv); }

#include <iostream>

#include "cli/command.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/verify/verify.h"

namespace accrual {
namespace {

absl::StatusOr<Verdict> Verify(std::filesystem::path path) {
  if (path.extension() != ".safetensors") {
    const std::unique_ptr<Disk> disk = OpenDisk(path);
    if (!disk->Has("index.json")) return VerifyRun(*disk);
  }
  if (!path.has_filename()) path = path.parent_path();
  return VerifyPart(*OpenDisk(path.has_parent_path() ? path.parent_path() : "."), path.filename());
}

absl::Status Run(const std::filesystem::path& path) {
  const absl::StatusOr<Verdict> verdict = Verify(path);
  // Not with 1, which would say that something is damaged.
  if (!verdict.ok()) return BadInput(verdict.status().message());
  for (const std::string& line : verdict->damage) std::cout << Printable(line) << "\n";
  for (const std::string& line : verdict->notes) std::cout << Printable(line) << "\n";
  if (!verdict->damage.empty()) {
    std::cout.flush();
    return absl::DataLossError(absl::StrCat(path.string(), " is not sound"));
  }
  std::cout << "no damage";
  if (verdict->checkpoints + verdict->models > 0)
    std::cout << " in " << verdict->checkpoints << " checkpoint(s) and " << verdict->models
              << " model(s)";
  std::cout << "\n";
  return absl::OkStatus();
}

}  // namespace

Command AddVerify(CLI::App& app) {
  const auto path = std::make_shared<std::filesystem::path>();
  CLI::App* command =
      app.add_subcommand("verify", "Checks a run's checkpoints and models against their hashes");
  command->add_option("DIR", *path, "A run's output folder, or one model's file")->required();
  return {command, [path](Console&) { return Run(*path); }};
}

}  // namespace accrual

#include <iostream>

#include "cli/command.h"
#include "cli/flags/bucket_flags.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/bucket/open_folder.h"
#include "server/verify/verify.h"

namespace accrual {
namespace {

struct Flags {
  std::filesystem::path path;
  BucketOptions bucket = ReadersBucketOptions();
};

absl::StatusOr<Verdict> Verify(std::filesystem::path path, const BucketOptions& bucket) {
  if (path.extension() != ".safetensors") {
    const std::unique_ptr<Disk> disk = OpenFolder(path, bucket);
    if (!disk->Has("index.json")) return VerifyRun(*disk);
  }
  if (!path.has_filename()) path = path.parent_path();
  const std::string name = path.filename();
  return VerifyPart(*OpenForModel(path.has_parent_path() ? path.parent_path() : ".", name, bucket),
                    name);
}

absl::Status Run(const Flags& flags) {
  const absl::StatusOr<Verdict> verdict = Verify(flags.path, flags.bucket);
  // Not with 1, which would say that something is damaged.
  if (!verdict.ok()) return BadInput(verdict.status().message());
  for (const std::string& line : verdict->damage) std::cout << Printable(line) << "\n";
  for (const std::string& line : verdict->notes) std::cout << Printable(line) << "\n";
  if (!verdict->damage.empty()) {
    std::cout.flush();
    return absl::DataLossError(absl::StrCat(flags.path.string(), " is not sound"));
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
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("verify", "Checks a run's checkpoints and models against their hashes");
  command->add_option("DIR", flags->path, "A run's output folder, or one model's file")->required();
  AddBucketFlags(*command, flags->bucket);
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual

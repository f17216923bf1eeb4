#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <iostream>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/job_flags.h"
#include "cli/run_report.h"
#include "cli/signals.h"
#include "common/channel.h"
#include "common/host.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator.h"
#include "server/listener.h"
#include "server/run_folder.h"

namespace accrual {
namespace {

struct Flags {
  JobFlags job;
  std::string listen = "127.0.0.1:7070";
  std::filesystem::path out;
  std::filesystem::path address_file;
  bool overwrite = false;
  int min_workers = 1;
  int linger = 2;
  // Set by `train`, which gives the default number of slots and reports interruptions itself.
  bool supervised = false;
};

absl::Status ResolveSlots(const Flags& flags, const RunFolder& folder, v1::Job& job) {
  if (job.training().has_slots()) return absl::OkStatus();
  std::optional<v1::Job> stored;
  if (!flags.overwrite) {
    ASSIGN_OR_RETURN(stored, folder.StoredJob());
  }
  job.mutable_training()->set_slots(stored ? stored->training().slots() : flags.min_workers);
  return absl::OkStatus();
}

absl::Status WriteAddressFile(const std::filesystem::path& path, const std::string& line) {
  std::error_code ignored;
  if (!std::filesystem::is_other(path, ignored) && !std::filesystem::is_symlink(path, ignored)) {
    return WriteFile(path, {line});
  }
  // A link, a pipe or a terminal is written through, not replaced.
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  return file.valid() ? WriteAll(file, line, path) : FileError(path, "open it");
}

absl::Status Announce(Address address, const Flags& flags) {
  spdlog::info("listening on {}", address.ToString());
  if (!address.host.starts_with("127.") && address.host != "localhost" && address.host != "[::1]") {
    spdlog::warn("traffic is not encrypted, and whoever can reach this port can join the job");
  }
  if (flags.address_file.empty()) return absl::OkStatus();
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = HostName();
  return WriteAddressFile(flags.address_file, address.ToString() + "\n");
}

absl::Status Serve(const Flags& flags, const Address& address, CheckedJob& job,
                   const RunFolder& folder, Mailbox<Event>& events, Console& console) {
  ASSIGN_OR_RETURN(const auto listener, Listen(address, job.graph.size(), events));
  RETURN_IF_ERROR(Announce({address.host, listener->port()}, flags));
  const auto clock = [start = std::chrono::steady_clock::now()] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const auto on_progress = [&, started = false](const Progress& progress) mutable {
    // From now on, `train` can do without a worker. It learns so where it learnt the address.
    if (flags.supervised && !std::exchange(started, true))
      WriteAddressFile(flags.address_file, "started\n").IgnoreError();
    console.ShowProgress(progress);
  };
  Coordinator coordinator(job.file.job, job.graph, std::move(job.weights), folder,
                          {flags.min_workers, clock, on_progress});
  return coordinator.Run(events, std::chrono::seconds(flags.supervised ? 0 : flags.linger));
}

absl::Status Run(const Flags& flags, Console& console) {
  Mailbox<Event> events;
  ASSIGN_OR_RETURN(const Address address, Annotate(ParseAddress(flags.listen), "--listen"));
  ASSIGN_OR_RETURN(CheckedJob job, LoadAndCheck(flags.job));
  if (!flags.supervised && !job.file.job.training().has_slots()) {
    return BadInput(job.file.locations.Describe("training.slots"), ": is missing, and a server ",
                    "needs it; set it to the most devices that the job should use");
  }
  const StopWatcher watcher([&] { events.Push({.kind = Event::Kind::kInterrupt}); });
  const std::filesystem::path out =
      flags.out.empty() ? std::filesystem::path("runs") / job.file.job.name() : flags.out;
  ASSIGN_OR_RETURN(const RunFolder folder, RunFolder::Lock(out));
  RETURN_IF_ERROR(ResolveSlots(flags, folder, job.file.job));
  ASSIGN_OR_RETURN(const bool finished,
                   flags.overwrite ? false : folder.CheckSameJob(job.file.job));
  if (finished) {
    spdlog::info("this job has already finished in {}; --overwrite trains it again",
                 Printable(out.string()));
  } else {
    spdlog::info("{}", DescribeJob(job.file.job, job.graph));
    const absl::Status outcome = Serve(flags, address, job, folder, events, console);
    console.HideProgress();
    if (flags.supervised && absl::IsCancelled(outcome)) return absl::CancelledError("");
    RETURN_IF_ERROR(outcome);
  }
  ASSIGN_OR_RETURN(const RunReport report, ReadRunReport(out));
  std::cout << DescribeResult(report) << "model: " << Printable((out / kModelFile).string())
            << "\n";
  return absl::OkStatus();
}

}  // namespace

Command AddServer(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("server", "Holds a job's model, and hands out its work");
  flags->job.AddTo(*command);
  command->add_option("--listen", flags->listen, "Port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  command->add_option("--out", flags->out, "The output folder (default: runs/NAME)")
      ->type_name("DIR");
  command
      ->add_option("--address-file", flags->address_file, "Where to write the address for workers")
      ->type_name("FILE");
  command->add_flag("--overwrite", flags->overwrite, "Replaces the run in the output folder");
  command->add_option("--min-workers", flags->min_workers, "Waits for this many before it starts")
      ->check(CLI::Range(1, 65536))
      ->capture_default_str();
  command
      ->add_option("--linger", flags->linger,
                   "How long it tells late workers that the job has ended")
      ->type_name("SECONDS")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str();
  command->add_flag("--supervised", flags->supervised)->group("");
  return {command, [flags](Console& console) { return Run(*flags, console); }};
}

}  // namespace accrual

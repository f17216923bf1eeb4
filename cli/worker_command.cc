#include <spdlog/spdlog.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <string>
#include <thread>

#include "cli/command.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/device_flags.h"
#include "client/session.h"
#include "common/base/blocking_queue.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "launcher/exit_code.h"
#include "launcher/signals.h"
#include "worker/worker.h"

namespace accrual {
namespace {

struct Flags {
  ClientFlags client;
  std::string name;
  DeviceFlags device;
  HardwareShare share;
  std::optional<std::filesystem::path> data_root;
  // Set by `train`, whose server tells the user all about the job and its end.
  bool supervised = false;
};

// Ends the process if it is still running long after a failure or an interruption. A GPU that is
// stuck can block the very calls that would clean up, and reading data cannot be interrupted.
class Watchdog {
 public:
  ~Watchdog() { failures_.Close(); }

  void Arm(const absl::Status& failure) { failures_.Push(failure); }

 private:
  void Watch(const std::stop_token& stop) {
    const std::optional<absl::Status> failure = failures_.Pop();
    if (!failure) return;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    const bool interrupted = absl::IsCancelled(*failure);
    std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(interrupted ? 3 : 30),
                                           [] { return false; });
    if (stop.stop_requested()) return;
    if (interrupted) std::_Exit(kExitInterrupted);
    spdlog::error("{}; the clean-up did not end", Printable(failure->message()));
    std::_Exit(kExitFailed);
  }

  BlockingQueue<absl::Status> failures_;
  std::jthread thread_{[this](const std::stop_token& stop) { Watch(stop); }};
};

// Without any clean-up, which would wait for the thread that hangs.
void EndAsHung(const std::string& message) {
  spdlog::error("{}", message);
  std::_Exit(kExitHung);
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(const DialOptions dial, flags.client.LoadDialOptions());
  CatchStopSignals();  // Before the watchdog's thread, which must inherit the blocked signals.
  // Before the hardware, so that it also covers the hardware's clean-up.
  Watchdog watchdog;
  std::stop_source stop;
  const StopWatcher watcher([&] {
    watchdog.Arm(absl::CancelledError());
    stop.request_stop();
  });
  HardwareShare share = flags.share;
  std::atomic<bool> failed_here = false;
  share.on_failure = [&](const absl::Status& failure) {
    failed_here = true;
    watchdog.Arm(failure);
  };
  ASSIGN_OR_RETURN(const Hardware hardware, OpenHardware(flags.device, share));
  if (flags.supervised) spdlog::set_level(spdlog::level::warn);

  Worker worker(hardware, flags.data_root);
  absl::Status status = RunClient(
      {flags.client.server, std::chrono::duration<double>(flags.client.connect_timeout), dial},
      worker,
      {flags.name.empty() ? absl::StrCat(HostName(), ":", getpid()) : flags.name, share.on_failure,
       stop.get_token(), dial, /*explain_leaving=*/!flags.supervised, EndAsHung});
  if (flags.supervised && absl::IsAborted(status)) return absl::OkStatus();
  if (absl::IsCancelled(status)) {
    return absl::CancelledError(flags.supervised ? "" : "interrupted; its work goes to the others");
  }
  if (status.ok()) spdlog::info("the job has finished");
  return failed_here ? status : WithExitCode(status, flags.client.ExitCode(status));
}

}  // namespace

Command AddWorker(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("worker", "Computes for a server until its job ends");
  flags->client.AddTo(*command);
  command->add_option("--name", flags->name, "For logs and pages (default: HOST:PID)");
  flags->device.AddTo(*command);
  command
      ->add_option("--lanes", flags->share.lanes,
                   "Assignments at once (default: one a GPU, or cores / threads)")
      ->check(CLI::Range(1, 4096));
  AddDataRootFlag(*command, flags->data_root);
  command->add_option("--index", flags->share.index)->group("");
  command->add_option("--of", flags->share.of)->group("");
  command->add_flag("--supervised", flags->supervised)->group("");
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual

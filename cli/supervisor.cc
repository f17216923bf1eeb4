#include "cli/supervisor.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <set>

#include "cli/child.h"
#include "cli/exit_code.h"
#include "cli/signals.h"
#include "common/status.h"

namespace accrual {
namespace {

constexpr int kMaxRestarts = 3;  // Of each worker.
constexpr int kWorkerGraceMs = 5'000;
constexpr int kServerGraceMs = 30'000;

std::string DescribeEnd(const Child& child) {
  return child.result() < 0 ? absl::StrCat("was killed (", strsignal(-child.result()), ")")
                            : absl::StrCat("exited with code ", child.result());
}

class Supervisor {
 public:
  Supervisor(Child server, const std::vector<std::vector<std::string>>& arguments,
             const FileDescriptor& signals, Console& console)
      : server_(std::move(server)), arguments_(arguments), signals_(signals), console_(console) {}

  absl::Status Run() {
    while (server_.running()) {
      std::vector<pollfd> watched = {{signals_.get(), POLLIN, 0},
                                     {server_.pipe().get(), POLLIN, 0}};
      for (const Worker& worker : workers_)
        watched.push_back({worker.child.pipe().get(), POLLIN, 0});
      if (TEMP_FAILURE_RETRY(poll(watched.data(), watched.size(), stop_ ? kServerGraceMs : -1)) ==
          0) {
        server_.Signal(SIGKILL);
      }
      // First, since Ctrl-C reaches the children too, and they are not to be restarted.
      if (signalfd_siginfo signal; read(signals_.get(), &signal, sizeof(signal)) > 0) {
        // A second Ctrl-C is impatience. At once after the first, it is one sent to the group too.
        if (stop_ && std::chrono::steady_clock::now() > stopped_at_ + std::chrono::seconds(1)) {
          server_.Signal(SIGKILL);
        }
        Stop(absl::CancelledError(kInterrupted));
      }
      if (watched[1].revents != 0) {
        // Its address, and then a line once all of the workers have joined.
        for (const std::string& line : server_.ReadLines()) {
          server_started_ = !address_.empty();
          if (!server_started_) StartWorkers(line);
        }
      }
      for (size_t i = 2; i < watched.size() && server_.running(); ++i) {
        if (watched[i].revents != 0) OnWorkerOutput(i - 2);
      }
    }
    if (server_.result() >= 0) AwaitWorkers();
    if (server_.result() == kExitDone) return absl::OkStatus();
    if (stop_) return *stop_;
    if (server_.result() == kExitInterrupted) return absl::CancelledError(kInterrupted);
    if (server_.result() > 0 && server_.result() <= kExitBadInput) {
      return StatusOfExitCode(server_.result());
    }
    return absl::InternalError("the server " + DescribeEnd(server_));
  }

 private:
  struct Worker {
    Child child;
    int restarts = 0;
  };

  static constexpr std::string_view kInterrupted =
      "interrupted; the same command trains again from the start";

  absl::StatusOr<Child> StartWorker(size_t index) const {
    std::vector<std::string> arguments = arguments_[index];
    arguments.insert(arguments.begin(), {"worker", "--supervised", "--server=" + address_});
    return Child::Start(arguments, STDERR_FILENO);
  }

  void StartWorkers(const std::string& address) {
    address_ = address;
    while (!stop_ && workers_.size() < arguments_.size()) {
      absl::StatusOr<Child> child = StartWorker(workers_.size());
      if (!child.ok()) return Stop(child.status());
      workers_.push_back({*std::move(child)});
    }
  }

  void OnWorkerOutput(size_t index) {
    Worker& worker = workers_[index];
    Relay(worker);
    if (worker.child.running() || worker.child.result() == kExitDone || stop_) return;
    if (worker.child.result() == kExitBadInput) return Stop(StatusOfExitCode(kExitBadInput));
    if (worker.restarts++ == kMaxRestarts) {
      const std::string news = absl::StrCat("a worker ", DescribeEnd(worker.child), " after ",
                                            kMaxRestarts, " restarts");
      if (std::ranges::none_of(workers_,
                               [](const Worker& other) { return other.child.running(); }) ||
          !server_started_) {
        return Stop(absl::InternalError(news));
      }
      return spdlog::warn("{}; the others go on", news);
    }
    spdlog::warn("a worker {}; starting another", DescribeEnd(worker.child));
    absl::StatusOr<Child> child = StartWorker(index);
    if (!child.ok()) return Stop(child.status());
    worker.child = *std::move(child);
  }

  // Those that have joined were told of the end, and get a moment to release their GPUs. One that
  // is still starting would wait for the server in vain.
  void AwaitWorkers() {
    for (Worker& worker : workers_) {
      while (server_started_ && worker.restarts == 0 && worker.child.running()) {
        pollfd watched = {worker.child.pipe().get(), POLLIN, 0};
        if (TEMP_FAILURE_RETRY(poll(&watched, 1, kWorkerGraceMs)) == 0) return;
        Relay(worker);
      }
    }
  }

  // All workers tend to say the same, such as that a file is missing.
  void Relay(Worker& worker) {
    for (const std::string& line : worker.child.ReadLines()) {
      if (!stop_ && lines_shown_.insert(line).second) console_.WriteLine(line);
    }
  }

  void Stop(const absl::Status& reason) {
    if (stop_) return;
    stop_ = reason;
    stopped_at_ = std::chrono::steady_clock::now();
    server_.Signal(SIGTERM);
  }

  Child server_;
  const std::vector<std::vector<std::string>>& arguments_;
  const FileDescriptor& signals_;
  Console& console_;
  std::string address_;
  bool server_started_ = false;
  std::vector<Worker> workers_;
  std::set<std::string> lines_shown_;
  std::chrono::steady_clock::time_point stopped_at_;
  std::optional<absl::Status> stop_;  // Why the server was told to stop.
};

}  // namespace

absl::Status Supervise(std::vector<std::string> server,
                       const std::vector<std::vector<std::string>>& workers, Console& console) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the children's exit codes would be lost.
  const FileDescriptor signals = CatchStopSignals();
  // A number that is free, since the job itself may come through an inherited descriptor. The
  // child has no use for this one.
  const int address_descriptor = signals.get();
  server.insert(server.begin(),
                {"server", "--supervised", "--listen=127.0.0.1:0",
                 absl::StrCat("--min-workers=", workers.size()),
                 absl::StrCat("--address-file=/proc/self/fd/", address_descriptor)});
  ASSIGN_OR_RETURN(Child child, Child::Start(server, address_descriptor));
  return Supervisor(std::move(child), workers, signals, console).Run();
}

}  // namespace accrual

#include "launcher/supervisor.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <netinet/in.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <ranges>
#include <set>
#include <span>

#include "common/base/status.h"
#include "launcher/child.h"
#include "launcher/error_output.h"
#include "launcher/exit_code.h"
#include "launcher/signals.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

constexpr int kGraceMs = 5'000;
constexpr int kCheckpointGraceMs = 300'000;

// Bound but not listening, which keeps the port for a server across its restarts.
struct ReservedPort {
  FileDescriptor socket;
  std::string address;
};

absl::StatusOr<ReservedPort> ReservePort() {
  FileDescriptor reserved(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int on = 1;
  if (setsockopt(reserved.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(reserved.get(), generic, size) != 0 ||
      getsockname(reserved.get(), generic, &size) != 0) {
    return FileError("127.0.0.1", "find a free port");
  }
  return ReservedPort{std::move(reserved), absl::StrCat("127.0.0.1:", ntohs(address.sin_port))};
}

std::string DescribeEnd(const Child& child) {
  if (child.result() == kExitHung) return "hung";
  return child.result() < 0 ? absl::StrCat("was killed (", strsignal(-child.result()), ")")
                            : absl::StrCat("exited with code ", child.result());
}

// Whether it exited with an error of its own. A shell exits above 128 for a command that a signal
// has killed.
bool Failed(const Child& child) {
  const int code = child.result();
  return code > 0 && code <= 128 && code != kExitHung && code != kExitInterrupted;
}

// For the end of a message, where the user looks first.
std::string Cause(Child& child) {
  const std::string message = Failed(child) ? FailureMessage(child.errors().tail()) : "";
  return message.empty() ? "" : ": " + message;
}

absl::Status EndedEarly() {
  return absl::InternalError(absl::StrCat(
      "the workers' command ended before the job; let it run its loop to the end. Then ",
      kHowToResume));
}

class Supervisor {
 public:
  Supervisor(const LaunchPlan& plan, std::vector<std::string> addresses, Console& console)
      : plan_(plan), addresses_(std::move(addresses)), console_(console) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(Child first, Start(0));
    processes_.front() = {std::move(first), /*started=*/true};
    const auto grace_ms =
        static_cast<int>(std::min(kCheckpointGraceMs + 1000 * plan_.store_seconds, 1e9));
    // After a stop, a standby that was just taking over may still write its checkpoint.
    while (leader().running() || (stop_ && !finished_ && other_leader().running())) {
      std::vector<pollfd> watched = {{signals_.get(), POLLIN, 0}};
      for (const Process& process : processes_)
        watched.push_back({process.child.pipe().get(), POLLIN, 0});
      // After the job, the leader limits its own wait for the uploads.
      if (!Await(watched, stop_ && !finished_ ? grace_ms : -1)) SignalLeaders(SIGKILL);
      // First, since Ctrl-C reaches the children too, and they are not to be restarted.
      if (signalfd_siginfo signal; read(signals_.get(), &signal, sizeof(signal)) > 0) OnSignal();
      for (size_t i = 0; i < processes_.size(); ++i) {
        if (watched[i + 1].revents != 0 && MayLead(i)) OnLeaderOutput(i);
      }
      for (size_t i = 0; i < processes_.size() && leader().running(); ++i) {
        if (watched[i + 1].revents != 0 && !MayLead(i)) OnOutput(i);
      }
      // The user's program may end at any time. If the job has finished, the leader's code shows
      // it.
      if ((finished_ || (started_ && !plan_.command.empty())) && !AnyWorkerRuns())
        Stop(EndedEarly());
    }
    StopChildren();
    const int result = leader().result();
    if (result == kExitDone) return late_failure_;
    if (stop_ && result != kExitNotUploaded) return *stop_;
    if (result == kExitInterrupted) return Interrupted();
    return StatusOfExitCode(result);
  }

 private:
  struct Process {
    Child child = {};
    bool started = false;
    int restarts = 0;
  };

  Child& leader() { return processes_[leader_].child; }
  // Its standby, or else itself.
  Child& other_leader() { return processes_[(leader_ + plan_.servers) % addresses_.size()].child; }
  size_t ShardOf(size_t index) const { return index % plan_.servers; }
  bool MayLead(size_t index) const { return IsServer(index) && ShardOf(index) == 0; }
  bool IsSecond(size_t index) const { return IsServer(index) && ShardOf(index) != index; }
  bool IsServer(size_t index) const { return index < addresses_.size(); }
  bool IsCommand(size_t index) const { return !IsServer(index) && !plan_.command.empty(); }

  bool AnyWorkerRuns() const {
    return std::ranges::any_of(processes_ | std::views::drop(addresses_.size()),
                               [](const Process& process) { return process.child.running(); });
  }

  // As poll, and passes the commands' standard error on meanwhile. Returns false after the timeout.
  bool Await(std::vector<pollfd>& watched, int timeout_ms) {
    const auto began = std::chrono::steady_clock::now();
    const auto ready = [](const pollfd& each) { return each.revents != 0; };
    for (int left = timeout_ms;;) {
      std::vector<pollfd> all = watched;
      std::vector<ErrorOutput*> outputs;
      for (Process& process : processes_) {
        if (!process.child.errors().descriptor().valid()) continue;
        outputs.push_back(&process.child.errors());
        all.push_back({outputs.back()->descriptor().get(), POLLIN, 0});
      }
      TEMP_FAILURE_RETRY(poll(all.data(), all.size(), left));
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (ready(all[watched.size() + i])) outputs[i]->Forward();
      }
      std::copy_n(all.begin(), watched.size(), watched.begin());
      if (std::ranges::any_of(watched, ready)) return true;
      if (timeout_ms < 0) continue;
      const auto waited = std::chrono::steady_clock::now() - began;
      left = timeout_ms - static_cast<int>(waited / std::chrono::milliseconds(1));
      if (left <= 0) return false;
    }
  }

  std::string LeaderAddresses() const {
    return plan_.standbys == 0 ? addresses_[0] : addresses_[0] + "," + addresses_[plan_.servers];
  }

  absl::StatusOr<Child> StartCommand(size_t rank) const {
    Child::Variables variables = {{"ACCRUAL_SERVER", LeaderAddresses()},
                                  {"LOCAL_RANK", absl::StrCat(rank)}};
    for (const char* other :
         {"SERVER_FILE", "TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY", "TLS_SERVER_NAME"}) {
      variables[absl::StrCat("ACCRUAL_", other)] = "";
    }
    return Child::StartCommand(plan_.command, variables, signals_.get());
  }

  // Processes are the shards, the second server of each if there are standbys, and then the
  // workers.
  absl::StatusOr<Child> Start(size_t index) const {
    const std::string log_format = console_.json() ? "--log-format=json" : "--log-format=text";
    if (!IsServer(index)) {
      if (!plan_.command.empty()) return StartCommand(index - addresses_.size());
      std::vector<std::string> arguments = plan_.workers[index - addresses_.size()];
      arguments.insert(arguments.begin(),
                       {"worker", "--supervised", log_format, "--server=" + LeaderAddresses()});
      return Child::Start(arguments, STDERR_FILENO);
    }
    // A number that is free, since the job itself may come through an inherited descriptor. The
    // child has no use for this one.
    const int pipe = MayLead(index) ? signals_.get() : STDERR_FILENO;
    std::vector<std::string> arguments = {
        "server", "--supervised", log_format, absl::StrCat("--shard=", ShardOf(index)),
        "--peers=" + absl::StrJoin(std::span(addresses_).first(plan_.servers), ",")};
    if (IsSecond(index)) {
      arguments.insert(arguments.end(), {"--standby-for=" + addresses_[ShardOf(index)],
                                         "--listen=" + addresses_[index]});
    }
    arguments.insert(arguments.end(), plan_.every_server.begin(), plan_.every_server.end());
    if (MayLead(index)) arguments.push_back(absl::StrCat("--news-descriptor=", pipe));
    if (MayLead(index) && !monitor_.empty()) arguments.push_back("--monitor=" + monitor_);
    if (index == 0 && !started_) {
      arguments.push_back(absl::StrCat("--min-workers=", plan_.workers.size()));
      arguments.insert(arguments.end(), plan_.first_start.begin(), plan_.first_start.end());
    } else {
      arguments.insert(arguments.end(),
                       {"--out=" + folder_, "--", absl::StrCat(folder_, "/", kJobFile)});
    }
    return Child::Start(arguments, pipe);
  }

  void OnSignal() {
    // A second Ctrl-C kills the leader, unless it comes within a second: then it is the first one
    // again, sent to the process group.
    if (stop_ && std::chrono::steady_clock::now() > stopped_at_ + std::chrono::seconds(1)) {
      SignalLeaders(SIGKILL);
    }
    if (finished_ && AnyWorkerRuns()) {
      late_failure_.Update(
          absl::CancelledError("the job has finished, but its workers were interrupted"));
    }
    Stop(Interrupted());
  }

  void OnLeaderOutput(size_t index) {
    Child& child = processes_[index].child;
    for (const std::string& line : child.ReadLines()) {
      if (line == kStartedMessage) {
        started_ = true;
        StartFrom(1);
      }
      if (line == kWorkingMessage) working_ = true;
      if (line == kFinishedMessage) {
        finished_ = true;
        leader_ = index;
      }
      if (line.starts_with(kMonitorMessage)) monitor_ = line.substr(kMonitorMessage.size());
      if (std::string_view rest = line; absl::ConsumePrefix(&rest, kListeningMessage)) {
        absl::CUnescape(rest, &folder_);
        leader_ = index;
        StartFrom(1);
      }
      if (line == kWaitingMessage && !plan_.command.empty()) StartFrom(addresses_.size());
      if (line == kWaitingMessage && plan_.command.empty()) {
        Stop(
            BadInput("the job has `model: external`, so its workers are your own program; start "
                     "that, as in `accrual train JOB -- python train.py`"));
      }
    }
    const int result = child.result();
    if (child.running() || stop_ || result == kExitDone) return;
    if (result == kExitNotUploaded) {
      leader_ = index;
      return;
    }
    if (index != leader_) {
      if (result == kExitBadInput) return Stop(StatusOfExitCode(result));
      if (!finished_) Replace(index);
      return;
    }
    // After one of its own exit codes, it has already printed the error.
    const bool interrupted = result == kExitInterrupted;
    if (interrupted ? plan_.standbys > 0 && started_ : result < 0 || result > kExitBadInput)
      Replace(index);
  }

  void StartFrom(size_t first) {
    for (size_t index = first; !stop_ && index < processes_.size(); ++index) {
      // Until the run has started, its folder has no job for a standby.
      if (processes_[index].started || (IsSecond(index) && !started_)) continue;
      absl::StatusOr<Child> child = Start(index);
      if (!child.ok()) return Stop(child.status());
      processes_[index] = {*std::move(child), /*started=*/true};
    }
  }

  void OnOutput(size_t index) {
    Child& child = processes_[index].child;
    Relay(child);
    if (child.running() || stop_) return;
    if (child.result() == kExitDone) {
      // The first round would wait for it.
      if (!started_ && !plan_.command.empty() && !finished_) Stop(EndedEarly());
      return;
    }
    if (child.result() == kExitFaulty && !IsServer(index) && started_) {
      if (AnyWorkerRuns()) return spdlog::warn("a worker was barred, and is not started again");
      return Stop(absl::InternalError("the last worker was barred as faulty"));
    }
    // A hung worker is still replaced, so that its program can fetch and use the final model.
    if (finished_ && child.result() != kExitHung) {
      if (IsServer(index)) return;
      return late_failure_.Update(absl::InternalError(absl::StrCat(
          "the job has finished, but then a worker ", DescribeEnd(child), Cause(child))));
    }
    // The job and its data were good for the worker that this one replaced, but its GPU may not be.
    if (child.result() == kExitBadInput && (IsServer(index) || processes_[index].restarts == 0)) {
      if (!IsCommand(index)) return Stop(StatusOfExitCode(kExitBadInput));
      return Stop(BadInput("a worker ", DescribeEnd(child), Cause(child)));
    }
    // Nothing shows that the program can work, and it would only fail in the same way again.
    if (IsCommand(index) && !working_ && Failed(child)) {
      return Stop(absl::InternalError(
          absl::StrCat("a worker ", DescribeEnd(child), " before it had any work", Cause(child))));
    }
    Replace(index);
  }

  void Replace(size_t index) {
    Process& process = processes_[index];
    const std::string who = !IsServer(index) ? "a worker"
                            : plan_.standbys > 0
                                ? absl::StrCat("a server of shard ", ShardOf(index))
                            : addresses_.size() == 1 ? "the server"
                                                     : absl::StrCat("shard ", index);
    std::string message = absl::StrCat(who, " ", DescribeEnd(process.child));
    if (process.restarts++ == plan_.max_restarts) {
      absl::StrAppend(&message, " after ", plan_.max_restarts, " restarts");
      if (IsServer(index) || !started_ || !AnyWorkerRuns()) {
        return Stop(absl::InternalError(message + " (see --max-restarts)" + Cause(process.child)));
      }
      return spdlog::warn("{}; the others go on", message);
    }
    spdlog::warn("{}; starting another", message);
    absl::StatusOr<Child> child = Start(index);
    if (!child.ok()) return Stop(child.status());
    process.child = *std::move(child);
  }

  // The others get a moment to finish their files and release their GPUs.
  void StopChildren() {
    for (const Process& process : processes_) process.child.Signal(SIGTERM);
    for (Process& process : processes_) {
      while (process.child.running()) {
        std::vector<pollfd> watched = {{process.child.pipe().get(), POLLIN, 0}};
        if (!Await(watched, kGraceMs)) return;
        Relay(process.child);
      }
    }
  }

  // All workers tend to print the same line, such as that a file is missing.
  void Relay(Child& child) {
    for (const std::string& line : child.ReadLines()) {
      if (!stop_ && lines_shown_.insert(line).second) console_.Relay(line);
    }
  }

  void Stop(const absl::Status& reason) {
    if (stop_) return;
    stop_ = reason;
    stopped_at_ = std::chrono::steady_clock::now();
    SignalLeaders(SIGTERM);
  }

  // The standby first, or it would take over.
  void SignalLeaders(int signal) {
    if (plan_.standbys > 0) other_leader().Signal(signal);
    leader().Signal(signal);
  }

  const LaunchPlan& plan_;
  const std::vector<std::string> addresses_;
  Console& console_;
  const FileDescriptor signals_ = CatchStopSignals();
  std::vector<Process> processes_ = std::vector<Process>(addresses_.size() + plan_.workers.size());
  size_t leader_ = 0;
  std::string folder_;
  std::string monitor_ = plan_.monitor;
  bool started_ = false;
  bool working_ = false;
  bool finished_ = false;
  absl::Status late_failure_;  // Of the user's programs, once the job has finished.
  std::set<std::string> lines_shown_;
  std::chrono::steady_clock::time_point stopped_at_;
  std::optional<absl::Status> stop_;  // Why shard 0 was told to stop.
};

}  // namespace

absl::Status Supervise(const LaunchPlan& plan, Console& console) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the children's exit codes would be lost.
  std::vector<ReservedPort> ports(static_cast<size_t>(plan.servers) * (1 + plan.standbys));
  std::vector<std::string> addresses;
  for (ReservedPort& port : ports) {
    ASSIGN_OR_RETURN(port, ReservePort());
    addresses.push_back(port.address);
  }
  return Supervisor(plan, std::move(addresses), console).Run();
}

}  // namespace accrual

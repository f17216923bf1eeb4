#include "launcher/signals.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "launcher/exit_code.h"

namespace accrual {

FileDescriptor CatchStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction hangup{};
  if (sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
    sigaddset(&signals, SIGHUP);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return FileDescriptor(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
}

StopWatcher::StopWatcher(std::function<void()> on_stop, bool until_eof)
    : signals_(CatchStopSignals()),
      wake_(eventfd(0, EFD_CLOEXEC)),
      thread_([this, until_eof, on_stop = std::move(on_stop)] {
        std::array<pollfd, 3> watched = {{{signals_.get(), POLLIN, 0},
                                          {wake_.get(), POLLIN, 0},
                                          {until_eof ? STDIN_FILENO : -1, POLLIN, 0}}};
        std::optional<std::chrono::steady_clock::time_point> first;
        for (signalfd_siginfo signal;
             TEMP_FAILURE_RETRY(poll(watched.data(), watched.size(), -1)) > 0 &&
             (watched[2].revents != 0 || read(signals_.get(), &signal, sizeof(signal)) > 0);) {
          watched[2].fd = -1;
          const auto now = std::chrono::steady_clock::now();
          if (first && now > *first + std::chrono::seconds(1)) std::_Exit(kExitInterrupted);
          if (first) continue;
          first = now;
          on_stop();
        }
      }) {}

StopWatcher::~StopWatcher() {
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

}  // namespace accrual

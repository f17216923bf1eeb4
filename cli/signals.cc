#include "cli/signals.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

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

StopWatcher::StopWatcher(std::function<void()> on_stop)
    : signals_(CatchStopSignals()),
      wake_(eventfd(0, EFD_CLOEXEC)),
      thread_([this, on_stop = std::move(on_stop)] {
        std::array<pollfd, 2> watched = {{{signals_.get(), POLLIN, 0}, {wake_.get(), POLLIN, 0}}};
        TEMP_FAILURE_RETRY(poll(watched.data(), watched.size(), -1));
        if (watched[0].revents != 0) on_stop();
      }) {}

StopWatcher::~StopWatcher() {
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

}  // namespace accrual

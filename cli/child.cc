#include "cli/child.h"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

namespace accrual {

absl::StatusOr<Child> Child::Start(const std::vector<std::string>& arguments, int pipe_as) {
  std::error_code ignored;
  std::string program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  std::vector<char*> argv = {program.data()};
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return FileError(program, "start it");
  FileDescriptor reader(ends[0]);
  const FileDescriptor writer(ends[1]);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return FileError(program, "start it");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(writer.get(), pipe_as);
    fcntl(pipe_as, F_SETFD, 0);  // In case dup2 had nothing to do.
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    execv(argv[0], argv.data());
    execv("/proc/self/exe", argv.data());  // The program's file has been replaced or removed.
    _exit(127);
  }
  return Child(pid, std::move(reader));
}

Child::~Child() {
  if (!running()) return;
  Signal(SIGKILL);
  Reap();
}

void Child::Signal(int number) const {
  if (running()) kill(pid_, number);
}

std::vector<std::string> Child::ReadLines() {
  std::array<char, 4096> block{};
  const ssize_t count = TEMP_FAILURE_RETRY(read(pipe_.get(), block.data(), block.size()));
  if (count > 0) {
    partial_line_.append(block.data(), count);
  } else {
    if (!partial_line_.empty()) partial_line_ += '\n';
    Reap();
  }
  std::vector<std::string> lines = absl::StrSplit(partial_line_, '\n');
  partial_line_ = lines.back();
  lines.pop_back();
  return lines;
}

void Child::Reap() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  result_ = WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
  pipe_ = FileDescriptor();
}

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "launcher/error_output.h"

namespace accrual {

// Another process, with a pipe from it. It never outlives this object, nor the
// thread that started it, even if that is killed.
class Child {
 public:
  // An empty value removes the variable.
  using Variables = std::map<std::string, std::string>;

  // Starts this program. In the child, descriptor number `pipe_as` is the pipe.
  static absl::StatusOr<Child> Start(const std::vector<std::string>& arguments, int pipe_as);
  // The same for any program on the PATH. If that cannot be run, the child says so and exits as for
  // bad input.
  static absl::StatusOr<Child> StartCommand(const std::vector<std::string>& command,
                                            const Variables& variables, int pipe_as);

  // One that has not been started.
  Child() = default;
  Child(Child&& other) noexcept = default;
  Child& operator=(Child&& other) noexcept = default;
  ~Child();

  void Signal(int number) const;

  // Readable when there are lines, or when the child has ended. Invalid after that.
  const FileDescriptor& pipe() const { return pipe_; }
  // Call it when pipe() is readable.
  std::vector<std::string> ReadLines();

  // A command's standard error. The child's own children may keep it open after it exits.
  ErrorOutput& errors() { return errors_; }

  bool running() const { return pipe_.valid(); }
  // Once it has ended: its exit code, or minus the signal that killed it.
  int result() const { return result_; }

 private:
  Child(pid_t pid, FileDescriptor pipe) : pid_(pid), pipe_(std::move(pipe)) {}
  static absl::StatusOr<Child> Fork(std::vector<std::string> command, int pipe_as,
                                    const std::function<void(char** argv)>& exec);
  void Reap();

  pid_t pid_ = 0;
  FileDescriptor pipe_;
  ErrorOutput errors_;
  std::string partial_line_;
  int result_ = 0;
};

}  // namespace accrual

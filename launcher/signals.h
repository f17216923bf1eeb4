#pragma once

#include <functional>
#include <thread>

#include "common/base/files.h"

namespace accrual {

// Blocks Ctrl-C, SIGTERM and (unless it is ignored, as under nohup) SIGHUP on this thread and on
// those that it starts later, and returns a descriptor that is readable once one has come.
FileDescriptor CatchStopSignals();

// Calls `on_stop`, on a thread of its own, at the first of those signals. Another, a second or more
// later, ends the process at once. With `until_eof`, the end of standard input counts as one.
// Create it before any other thread.
class StopWatcher {
 public:
  explicit StopWatcher(std::function<void()> on_stop, bool until_eof = false);
  ~StopWatcher();

 private:
  FileDescriptor signals_;
  FileDescriptor wake_;
  std::thread thread_;
};

}  // namespace accrual

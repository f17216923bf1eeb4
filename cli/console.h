#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <string_view>

#include "server/progress.h"

namespace accrual {

// Standard error, shared by the log and the progress bar. It is spdlog's default sink while it
// lives. Thread-safe.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void WriteLine(std::string_view line);

  // A bar on a terminal, and a plain line now and then elsewhere. Cheap to call often.
  void ShowProgress(const Progress& progress);
  void HideProgress();

 private:
  void WriteLocked(std::string_view line);

  const bool terminal_;
  std::mutex mutex_;  // Guards the rest.
  std::string bar_;
  std::chrono::steady_clock::time_point shown_at_;
};

}  // namespace accrual

#include "cli/console.h"

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace accrual {
namespace {

using namespace std::chrono_literals;

class ConsoleSink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit ConsoleSink(Console& console) : console_(console) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    console_.WriteLine(absl::StrCat(
        absl::FormatTime("%H:%M:%S ", absl::FromChrono(message.time), absl::LocalTimeZone()),
        message.level >= spdlog::level::warn ? "warning: " : "",
        std::string_view(message.payload.data(), message.payload.size())));
  }
  void flush_() override {}

  Console& console_;
};

bool IsTerminal() {
  const char* term = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (term == nullptr || std::string_view(term) != "dumb");
}

int TerminalWidth() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::Console() : terminal_(IsTerminal()), shown_at_(std::chrono::steady_clock::now()) {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("accrual", std::make_shared<ConsoleSink>(*this)));
}

Console::~Console() { spdlog::default_logger()->sinks().clear(); }

void Console::WriteLine(std::string_view line) {
  const std::lock_guard lock(mutex_);
  WriteLocked(absl::StrCat(line, "\n"));
}

void Console::ShowProgress(const Progress& progress) {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now - shown_at_ < (terminal_ ? 100ms : 5s)) return;
  shown_at_ = now;
  if (!terminal_) return WriteLocked(FormatProgress(progress, 0) + "\n");
  // A line that wraps could not be redrawn.
  const int width = TerminalWidth() - 1;
  bar_ = FormatProgress(progress, std::clamp(width - 66, 0, 40)).substr(0, width);
  WriteLocked("");
}

void Console::HideProgress() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(bar_, "").empty()) WriteLocked("");
}

void Console::WriteLocked(std::string_view line) {
  const std::string text = absl::StrCat(terminal_ ? "\r\x1b[K" : "", line, bar_);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace accrual

#include "server/output/progress.h"

#include <absl/strings/str_format.h>

#include <cmath>

#include "common/base/text.h"

namespace accrual {

std::string FormatEpoch(int64_t epoch, int epochs) {
  return absl::StrFormat("epoch %d%s", epoch, epochs > 0 ? absl::StrFormat("/%d", epochs) : "");
}

std::string FormatProgress(const Progress& progress, int bar_width) {
  std::string bar;
  if (bar_width > 0) {
    const int done = static_cast<int>(progress.fraction * bar_width);
    bar = "[" + std::string(done, '=') + std::string(bar_width - done, ' ') + "] ";
  }
  std::string line = absl::StrFormat("%s  %s%d%%  loss %.4g  %s examples/s",
                                     FormatEpoch(progress.epoch, progress.epochs), bar,
                                     static_cast<int>(100 * progress.fraction), progress.loss,
                                     FormatCount(std::llround(progress.examples_per_second)));
  if (progress.fraction > 0) line += "  " + FormatDuration(progress.seconds_left) + " left";
  return line;
}

}  // namespace accrual

#pragma once

#include <cstdint>
#include <string>

namespace accrual {

// Where a job stands, for a person who watches it.
struct Progress {
  int epoch = 1;
  int epochs = 1;       // 0 if that is not known.
  double fraction = 0;  // Of the whole job.
  double loss = 0;
  double examples_per_second = 0;
  double seconds_left = 0;
};

// As in "epoch 2/5".
std::string FormatEpoch(int64_t epoch, int epochs);

// One line, with a bar of `bar_width` characters unless that is 0.
std::string FormatProgress(const Progress& progress, int bar_width);

}  // namespace accrual

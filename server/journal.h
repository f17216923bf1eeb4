#pragma once

#include <absl/status/status.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "common/disk.h"

namespace accrual {

// metrics.jsonl. Lines that do not fit on the disk wait in memory, so they cannot stop the job.
class Journal {
 public:
  // Goes on after the last line that a checkpoint at this point includes.
  Journal(Disk& disk, int64_t version, int64_t epochs_ended);

  bool empty() const { return bytes_ == 0 && unwritten_.empty(); }
  void Append(const nlohmann::ordered_json& line);

 private:
  Disk& disk_;
  size_t bytes_ = 0;
  std::string unwritten_;
};

// With a line end. Invalid UTF-8, which a path may hold, is replaced.
std::string DumpJson(const nlohmann::ordered_json& json, int indent);

}  // namespace accrual

#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <map>
#include <string>
#include <vector>

#include "common/base/disk.h"

namespace accrual {

// What one pass over a folder has found.
class Findings {
 public:
  // With `first`, it repeats only the checks that failed there. The references must outlive it.
  Findings(const Disk& disk, const Findings* first) : disk_(disk), first_(first) {}

  // Runs a check of the file `name`, once. `version` tells apart the contents that a running job
  // gives one name. The check fails with kDataLoss for damage.
  void Check(const std::string& name, std::string_view version,
             absl::FunctionRef<absl::Status()> check);
  // For a file that must be there.
  void Expect(const std::string& name);
  void Note(std::string text) { notes_.push_back(std::move(text)); }

  const Disk& disk() const { return disk_; }
  // Why a check could not be made.
  const absl::Status& refusal() const { return refusal_; }
  std::vector<std::string> Damage() const;
  const std::vector<std::string>& notes() const { return notes_; }

  int checkpoints = 0;
  int models = 0;

 private:
  const Disk& disk_;
  const Findings* const first_;
  // By name and version. Empty if it is sound.
  std::map<std::pair<std::string, std::string>, std::string> faults_;
  std::vector<std::string> notes_;
  absl::Status refusal_;
};

}  // namespace accrual

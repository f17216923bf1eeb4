#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "proto/checkpoint.pb.h"

namespace accrual {

// A best model: its file of weights by its checksum, where 0 is none, and its tables by its
// version.
struct BestId {
  static BestId Of(const v1::Record& record) {
    return {record.best_checksum(),
            record.has_best() ? std::optional(record.best_version()) : std::nullopt};
  }

  uint64_t checksum = 0;
  std::optional<int64_t> version = {};
};

// The best models that the job may yet return to, whose files must therefore outlast their
// successors: those that a checkpoint names, or a standby's record.
class NamedBests {
 public:
  // `record` must outlive it. Unless it is `checkpointed` itself, any model counts as named until
  // the next checkpoint is written.
  NamedBests(const v1::Record& record, bool checkpointed)
      : record_(record), begun_(BestId::Of(record)), sent_{begun_, begun_} {
    if (checkpointed) written_ = begun_;
  }

  void OnCheckpointBegun(const BestId& best) { begun_ = best; }
  void OnCheckpointWritten() {
    written_ = begun_;
    if (!has_standby_) sent_ = {};
  }
  // The standby has the one before by the time that a third is sent.
  void OnSentToStandby(const BestId& best) {
    has_standby_ = true;
    sent_ = {sent_[1], best};
  }
  void OnFinished() { sent_ = {}; }

  // That of the newest checkpoint.
  const std::optional<BestId>& written() const { return written_; }

  bool NamesFile(uint64_t checksum) const {
    return Any([&](const BestId& best) { return best.checksum == checksum; });
  }
  bool NamesTables(int64_t version) const {
    return Any([&](const BestId& best) { return best.version == version; });
  }

 private:
  template <typename Matches>
  bool Any(Matches matches) const {
    const auto clean_matches = [&](const v1::CleanCheckpoint& clean) {
      return matches({clean.best_checksum(), clean.has_best_version()
                                                 ? std::optional(clean.best_version())
                                                 : std::nullopt});
    };
    return !written_ || matches(*written_) || matches(begun_) ||
           std::ranges::any_of(sent_, matches) ||
           std::ranges::any_of(record_.clean(), clean_matches);
  }

  const v1::Record& record_;
  std::optional<BestId> written_;
  BestId begun_;
  std::array<BestId, 2> sent_;
  bool has_standby_ = false;
};

}  // namespace accrual

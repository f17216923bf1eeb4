#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/leader/shard_group.h"

namespace accrual {

// Decides when all shards write a checkpoint, and which ones they keep. One is written at a time,
// and an older one is removed only once every shard holds a newer, and no audit may need it.
class Checkpointer {
 public:
  // A job's progress. A second checkpoint at an equal mark would add nothing.
  struct Mark {
    int64_t version = 0;
    int64_t epochs_ended = 0;
    int64_t round = 0;
    int64_t validated_version = 0;

    bool operator==(const Mark&) const = default;
  };

  // The references must outlive it. `kept` runs from old to new. Its last is the one that `saved`
  // was resumed from; without that, a checkpoint is due at once.
  Checkpointer(const v1::Checkpoint& settings, const v1::Record& record, ShardGroup& shards,
               std::vector<CheckpointId> kept, const std::optional<Mark>& saved, double now);

  bool Due(const Mark& mark, double now) const;
  bool writing() const { return attempt_.has_value(); }
  bool Holds(const Mark& mark) const { return mark == saved_; }

  void Begin(int64_t incarnation, const Mark& mark, double now);
  // `error` is empty if the shard has written its file. Returns whether all now have.
  bool OnSaved(std::string_view file, const std::string& error, double now);

  CheckpointId newest() const { return kept_.empty() ? CheckpointId() : kept_.back(); }
  double saved_at() const { return saved_at_; }
  // Of the latest attempt; empty if it did not fail.
  const std::string& error() const { return error_; }

 private:
  struct Attempt {
    CheckpointId id;
    Mark mark;
    std::set<int> answered = {};
    std::string error = {};
  };

  void Prune(const CheckpointId& through) const;

  const v1::Checkpoint& settings_;
  const v1::Record& record_;
  ShardGroup& shards_;
  std::vector<CheckpointId> kept_;
  std::optional<Mark> saved_;
  double saved_at_;
  std::optional<int64_t> attempted_round_;
  double attempted_at_;
  std::optional<Attempt> attempt_;
  std::string error_;
};

}  // namespace accrual

#pragma once

#include <cstdint>
#include <vector>

#include "common/job/job.h"
#include "proto/wire.pb.h"
#include "server/schedule/partition.h"

namespace accrual {

// The whole job as rounds and assignments, fixed before any of it runs. Rounds are counted from
// 0 through all epochs. Not thread-safe.
//
// A stream's length is not known. Its epochs have more rounds than it can use, each with a full
// minibatch for every slot, and those that are left when it ends are skipped.
class Plan {
 public:
  // `job` must outlive the plan. A stream has 0 rows.
  Plan(const v1::Job& job, int64_t rows);

  const v1::Job& job() const { return job_; }
  int slots() const { return job_.training().slots(); }
  int64_t rounds_per_epoch() const { return rounds_per_epoch_; }
  bool stream() const { return stream_; }
  // training.max_updates may end the job before these.
  int64_t rounds() const { return rounds_per_epoch_ * MaxEpochs(job_); }
  // The rounds that the job will train, and the epochs that they reach into; 0 if not known.
  int64_t steps() const;
  int epochs() const;
  int64_t examples_per_epoch() const { return examples_per_epoch_; }
  int64_t EpochOf(int64_t round) const { return round / rounds_per_epoch_; }

  // Slots run out of rows from the last one down, so those in a round are [0, SlotsIn).
  int SlotsIn(int64_t round) const;
  int64_t ExamplesIn(int64_t round) const;
  int64_t ExamplesOf(int64_t round, int slot) const;
  int64_t ExamplesOf(int64_t round, int first, int count) const;
  // The slot's first round from `round` on, or rounds() if it has none.
  int64_t NextRound(int64_t round, int slot) const;

  // Whether the means of several slots make up one mean, so that each counts by its weight.
  bool IsOneMean(int64_t round) const;

  // The schedule's factor for a step over the examples [from, to) of the whole job.
  double LrFactor(double from, double to) const;

  // With the rows and seeds of the slot's next `ahead` rounds, as far as the epoch goes.
  v1::Assignment Assign(int64_t round, int slot, int ahead = 0) const;

 private:
  struct EpochRows {
    int64_t epoch = -1;
    std::vector<uint32_t> rows;
  };

  // The rows that each slot has behind it when the round starts, unless it has run out.
  int64_t RowsBefore(int64_t round) const { return round % rounds_per_epoch_ * pass_rows_; }

  v1::Assignment Deal(int64_t round, int slot) const;

  const v1::Job& job_;
  bool stream_;
  Partition partition_;
  int64_t pass_rows_;
  int64_t rounds_per_epoch_;
  int64_t examples_per_epoch_ = 0;
  int longer_slots_ = 0;                   // Those with as many rows as slot 0.
  mutable std::vector<EpochRows> cached_;  // By slot.
};

}  // namespace accrual

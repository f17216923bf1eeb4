#include "server/schedule/plan.h"

#include <algorithm>

#include "common/base/random.h"
#include "server/schedule/lr_schedule.h"

namespace accrual {
namespace {

constexpr int64_t kRoundsOfStream = int64_t{1} << 31;

int64_t CeilDiv(int64_t a, int64_t b) { return a > 0 ? (a - 1) / b + 1 : 0; }

}  // namespace

Plan::Plan(const v1::Job& job, int64_t rows)
    : job_(job),
      stream_(rows == 0),
      partition_(job, stream_ ? int64_t{slots()} * job.training().batch_size() : rows),
      pass_rows_(job.training().push_every() == 0
                     ? partition_.SizeOf(0)
                     : int64_t{job.training().push_every()} * job.training().batch_size()),
      rounds_per_epoch_(stream_ ? kRoundsOfStream : CeilDiv(partition_.SizeOf(0), pass_rows_)),
      cached_(slots()) {
  for (int slot = 0; slot < slots(); ++slot) {
    examples_per_epoch_ += partition_.SizeOf(slot);
    if (partition_.SizeOf(slot) == partition_.SizeOf(0)) ++longer_slots_;
  }
  if (stream_) examples_per_epoch_ = 0;
}

int64_t Plan::steps() const {
  if (!job_.training().has_max_updates()) return stream_ ? 0 : rounds();
  return std::min(rounds(), CeilDiv(job_.training().max_updates(), SumsRounds(job_) ? 1 : slots()));
}

int Plan::epochs() const {
  if (stream_) return job_.training().has_epochs() ? job_.training().epochs() : 0;
  return static_cast<int>(CeilDiv(steps(), rounds_per_epoch_));
}

int Plan::SlotsIn(int64_t round) const {
  return ExamplesOf(round, slots() - 1) > 0 ? slots() : longer_slots_;
}

int64_t Plan::ExamplesIn(int64_t round) const {
  return longer_slots_ * ExamplesOf(round, 0) +
         (slots() - longer_slots_) * ExamplesOf(round, slots() - 1);
}

int64_t Plan::ExamplesOf(int64_t round, int slot) const {
  if (stream_) return pass_rows_;
  return std::clamp<int64_t>(partition_.SizeOf(slot) - RowsBefore(round), 0, pass_rows_);
}

int64_t Plan::ExamplesOf(int64_t round, int first, int count) const {
  int64_t examples = 0;
  for (int slot = first; slot < first + count; ++slot) examples += ExamplesOf(round, slot);
  return examples;
}

int64_t Plan::NextRound(int64_t round, int slot) const {
  if (partition_.SizeOf(slot) == 0) return rounds();
  return ExamplesOf(round, slot) > 0 ? round : (EpochOf(round) + 1) * rounds_per_epoch_;
}

bool Plan::IsOneMean(int64_t round) const {
  const v1::Training& training = job_.training();
  return SumsRounds(job_) && training.reduction() == v1::Training::MEAN &&
         !job_.has_local_optimizer() && SlotsIn(round) > 1;
}

double Plan::LrFactor(double from, double to) const {
  if (stream_) return 1;
  const auto per_epoch = static_cast<double>(examples_per_epoch_);
  const double epochs = static_cast<double>(steps()) / static_cast<double>(rounds_per_epoch_);
  return accrual::LrFactor(job_.schedule(), epochs, from / per_epoch, to / per_epoch);
}

// Its rows and its seed.
v1::Assignment Plan::Deal(int64_t round, int slot) const {
  v1::Assignment assignment;
  assignment.set_seed(StreamKey(job_.seed(), Stream::kAssignment, round, slot));
  if (stream_) return assignment;
  EpochRows& cached = cached_[slot];
  if (cached.epoch != EpochOf(round)) {
    cached = {EpochOf(round), partition_.RowsOf(EpochOf(round), slot)};
  }
  const auto first = cached.rows.begin() + RowsBefore(round);
  assignment.mutable_rows()->Assign(first, first + ExamplesOf(round, slot));
  return assignment;
}

v1::Assignment Plan::Assign(int64_t round, int slot, int ahead) const {
  const int64_t count = ExamplesOf(round, slot);
  const double fraction = static_cast<double>(count) / static_cast<double>(ExamplesIn(round));
  v1::Assignment assignment = Deal(round, slot);
  assignment.set_slot(slot);
  for (int64_t next = round + 1; next <= round + ahead; ++next) {
    if (EpochOf(next) != EpochOf(round) || ExamplesOf(next, slot) == 0) break;
    *assignment.add_ahead() = Deal(next, slot);
  }
  // Only a `path` can name images, which are worth decoding ahead.
  if (!job_.data().train().path().empty() && EpochOf(round + 1) == EpochOf(round)) {
    const int64_t next =
        std::min<int64_t>(ExamplesOf(round + 1, slot), job_.training().batch_size());
    const auto first = cached_[slot].rows.begin() + RowsBefore(round) + count;
    assignment.mutable_next_rows()->Assign(first, first + next);
    assignment.set_next_seed(StreamKey(job_.seed(), Stream::kAssignment, round + 1, slot));
  }
  const bool mean = job_.training().reduction() == v1::Training::MEAN;
  assignment.set_share(mean ? static_cast<float>(fraction) : 1);
  assignment.set_weighted(IsOneMean(round));
  if (job_.has_local_optimizer()) {
    // Where the job would be if all slots kept pace with this one.
    const int64_t before = EpochOf(round) * examples_per_epoch_ + RowsBefore(round) * slots();
    const auto position = [&](int64_t rows) {
      return static_cast<double>(before) +
             static_cast<double>(std::min(rows, count) * ExamplesIn(round)) /
                 static_cast<double>(count);
    };
    const int64_t batch = job_.training().batch_size();
    for (int64_t rows = 0; rows < count; rows += batch) {
      assignment.add_lr_factors(LrFactor(position(rows), position(rows + batch)));
    }
  }
  return assignment;
}

}  // namespace accrual

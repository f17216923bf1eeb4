#include "server/leader/script_lease.h"

#include <algorithm>
#include <cmath>

#include "server/shard/worker_table.h"

namespace accrual {

void DescribeToScript(const Plan& plan, const v1::Position& position, const v1::Record& record,
                      int64_t step, v1::Lease& lease) {
  const bool train = lease.kind() == v1::Lease::TRAIN;
  lease.set_epoch(train ? plan.EpochOf(lease.round()) : record.epochs_ended());
  // Where a round makes several updates, training.max_updates can leave some slots further on.
  lease.set_step(plan.steps() > 0 ? std::min(step, plan.steps() - 1) : step);
  lease.set_steps(plan.steps());
  const auto examples = static_cast<double>(position.examples());
  lease.set_lr(
      plan.job().optimizer().lr() *
      plan.LrFactor(examples, examples + static_cast<double>(plan.ExamplesIn(lease.round()))));
  lease.set_loss_scale(position.loss_scale());
  *lease.mutable_plateau_scores() = record.plateau_scores();
  if (!train || !plan.stream()) return;
  const auto ended = std::ranges::count_if(position.cursors(), &v1::Cursor::ended);
  const auto reading = std::ranges::find(position.cursors(), false, &v1::Cursor::ended);
  for (v1::Assignment& assignment : *lease.mutable_assignments()) {
    assignment.set_first_reading_slot(static_cast<int>(reading - position.cursors().begin()));
    *assignment.mutable_cursor() =
        position.cursors().empty() ? v1::Cursor() : position.cursors(assignment.slot());
    assignment.set_reading_slots(plan.slots() - static_cast<int>(ended));
  }
}

absl::Status CheckScriptTrailer(const Plan& plan, const Grant& grant, const v1::Trailer& trailer) {
  if (grant.kind != v1::Lease::TRAIN || trailer.non_finite()) return absl::OkStatus();
  const v1::Script& script = plan.job().script();
  const auto valid = [](const v1::Rates& rates) {
    return std::isfinite(rates.lr_factor()) && rates.momentum() >= 0 && rates.momentum() < 1;
  };
  if (trailer.rates_size() != (script.scheduled() ? script.groups_size() : 0) ||
      !std::ranges::all_of(trailer.rates(), valid)) {
    return Violation("a trailer takes rates for each group if the script has a scheduler");
  }
  if (trailer.cursors_size() != (plan.stream() ? grant.count : 0) || trailer.rows() < 0 ||
      trailer.rows() > plan.ExamplesOf(grant.round, grant.first, grant.count)) {
    return Violation("a trailer takes its rows and a cursor for each assignment of a stream");
  }
  if (trailer.overflow() && !plan.job().training().has_loss_scale())
    return Violation("only a job with training.loss_scale can skip an overflow");
  return absl::OkStatus();
}

}  // namespace accrual

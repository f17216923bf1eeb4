#include "server/scheduler.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "common/sum_tree.h"

namespace accrual {
namespace {

// Fixed by the job, so that the validation loss does not depend on the workers.
int64_t SliceRows(int64_t rows, int64_t batch) {
  constexpr int64_t kMaxSlices = 1024;
  return batch * std::max<int64_t>(8, (rows + batch * kMaxSlices - 1) / (batch * kMaxSlices));
}

}  // namespace

Scheduler::Scheduler(const Plan& plan, int64_t validation_rows)
    : plan_(plan),
      validation_rows_(validation_rows),
      slice_rows_(SliceRows(validation_rows, plan.job().training().batch_size())),
      slots_(plan.slots()),
      slices_((validation_rows + slice_rows_ - 1) / slice_rows_) {
  for (int slot = 0; slot < plan.slots(); ++slot) {
    slots_[slot].round = plan.NextRound(0, slot);
    ++slots_on_round_[slots_[slot].round];
  }
}

void Scheduler::AddWorker(WorkerId worker, int lanes) { workers_[worker] = {lanes}; }

void Scheduler::RemoveWorker(WorkerId worker) {
  for (auto next = grants_.begin(); next != grants_.end();) {
    const Grant& grant = (next++)->second;
    if (grant.worker == worker) Release(grant.id);
  }
  workers_.erase(worker);
}

std::vector<Grant> Scheduler::Dispatch(int64_t version) {
  std::vector<Grant> grants;
  const v1::Training& training = plan_.job().training();
  if (validating()) {
    FillIdleLanes(v1::Lease::VALIDATE, version, 0, grants);
  } else if (finished()) {
    return grants;
  } else if (training.consistency() == v1::Training::BSP) {
    DealRound(version, grants);
  } else {
    int64_t last_round = plan_.rounds() - 1;
    if (training.has_max_staleness()) {
      last_round = std::min(last_round, slowest_round() + training.max_staleness());
    }
    FillIdleLanes(v1::Lease::TRAIN, version, last_round, grants);
  }
  return grants;
}

// Gives each worker a run of consecutive slots, in proportion to its lanes. While the workers
// stay the same, so do their slots.
void Scheduler::DealRound(int64_t version, std::vector<Grant>& grants) {
  const int64_t round = slowest_round();
  std::vector<int> open;
  for (int slot = 0; slot < plan_.slots(); ++slot) {
    if (slots_[slot].round == round && !slots_[slot].leased) open.push_back(slot);
  }
  if (open.empty() || workers_.empty()) return;

  // Each slot goes to whoever would finish it first: by turns on a lane, then load.
  using Bid = std::tuple<bool, int, int, WorkerId>;
  std::set<Bid> bids;
  for (const auto& [id, worker] : workers_) {
    const bool avoided =
        std::ranges::any_of(open, [&](int slot) { return slots_[slot].failed_on == id; });
    bids.emplace(avoided, worker.load / worker.lanes, worker.load, id);
  }
  std::map<WorkerId, size_t> shares;
  for (size_t i = 0; i < open.size(); ++i) {
    const auto [avoided, turns, load, id] = bids.extract(bids.begin()).value();
    ++shares[id];
    bids.emplace(avoided, (load + 1) / workers_[id].lanes, load + 1, id);
  }

  std::span<const int> rest = open;
  for (auto [id, share] : shares) {
    while (share > 0) {
      size_t run = 1;
      while (plan_.job().training().accrue() && run < share && rest[run] == rest[run - 1] + 1)
        ++run;
      const int count = LargestTreeNode(rest[0], static_cast<int>(run), plan_.SlotsIn(round));
      grants.push_back(Lease(id, v1::Lease::TRAIN, version, rest[0], count));
      rest = rest.subspan(count);
      share -= count;
    }
  }
}

// One unit for each idle lane, those furthest behind first. Any more would wait, and grow stale.
void Scheduler::FillIdleLanes(v1::Lease::Kind kind, int64_t version, int64_t last_round,
                              std::vector<Grant>& grants) {
  const std::vector<Unit>& units = UnitsOf(kind);
  std::set<std::pair<int, WorkerId>> idle;  // By load.
  for (const auto& [id, worker] : workers_) {
    if (worker.load < worker.lanes) idle.emplace(worker.load, id);
  }
  std::vector<std::pair<int64_t, int>> open;
  for (int i = 0; std::cmp_less(i, units.size()); ++i) {
    if (!units[i].leased && units[i].round <= last_round) open.emplace_back(units[i].round, i);
  }
  std::ranges::sort(open);
  for (const auto& [round, index] : open) {
    const auto taker = std::ranges::find_if(
        idle, [&](const auto& entry) { return !Avoids(units[index], entry.second); });
    if (taker == idle.end()) continue;
    const auto [load, id] = idle.extract(taker).value();
    grants.push_back(Lease(id, kind, version, index, 1));
    if (load + 1 < workers_[id].lanes) idle.emplace(load + 1, id);
  }
}

bool Scheduler::Avoids(const Unit& unit, WorkerId worker) const {
  return unit.failed_on == worker && workers_.size() > 1;
}

v1::Lease Scheduler::Describe(const Grant& grant) const {
  v1::Lease lease;
  lease.set_id(grant.id);
  lease.set_kind(grant.kind);
  lease.set_version(grant.version);
  lease.set_round(grant.round);
  if (grant.kind == v1::Lease::TRAIN) {
    for (int slot = grant.first; slot < grant.first + grant.count; ++slot) {
      *lease.add_assignments() = plan_.Assign(grant.round, slot);
    }
  } else {
    v1::Assignment& assignment = *lease.add_assignments();
    const int64_t end = std::min(validation_rows_, (grant.first + 1) * slice_rows_);
    for (int64_t row = grant.first * slice_rows_; row < end; ++row) assignment.add_rows(row);
  }
  return lease;
}

const Grant* Scheduler::Find(WorkerId worker, int64_t lease) const {
  const auto found = grants_.find(lease);
  return found != grants_.end() && found->second.worker == worker ? &found->second : nullptr;
}

void Scheduler::Complete(int64_t lease) {
  const Grant grant = Release(lease);
  if (grant.kind == v1::Lease::VALIDATE) {
    slices_[grant.first] = {.round = 1, .failed_on = {}};
    --slices_left_;
    return;
  }
  const int64_t epochs_before = epochs_trained();
  for (int slot = grant.first; slot < grant.first + grant.count; ++slot) {
    slots_[slot] = {.round = plan_.NextRound(grant.round + 1, slot), .failed_on = {}};
    ++slots_on_round_[slots_[slot].round];
    if (--slots_on_round_[grant.round] == 0) slots_on_round_.erase(grant.round);
  }
  // The slot that ended this epoch now waits, so no other epoch ends before the validation does.
  if (epochs_trained() > epochs_before) {
    std::ranges::fill(slices_, Unit{});
    slices_left_ = validation_slices();
  }
}

bool Scheduler::Retry(int64_t lease) {
  const Grant grant = Release(lease);
  bool first_failure = true;
  for (Unit& unit : std::span(UnitsOf(grant.kind)).subspan(grant.first, grant.count)) {
    if (std::exchange(unit.failed_on, grant.worker)) first_failure = false;
  }
  return first_failure;
}

Grant Scheduler::Lease(WorkerId worker, v1::Lease::Kind kind, int64_t version, int first,
                       int count) {
  const std::span<Unit> units = std::span(UnitsOf(kind)).subspan(first, count);
  for (Unit& unit : units) unit.leased = true;
  workers_[worker].load += count;
  if (kind == v1::Lease::TRAIN) ++training_leases_;
  const int64_t id = next_id_++;
  return grants_[id] = {id, worker, kind, version, units.front().round, first, count};
}

Grant Scheduler::Release(int64_t lease) {
  const Grant grant = grants_.extract(lease).mapped();
  for (Unit& unit : std::span(UnitsOf(grant.kind)).subspan(grant.first, grant.count)) {
    unit.leased = false;
  }
  workers_[grant.worker].load -= grant.count;
  if (grant.kind == v1::Lease::TRAIN) --training_leases_;
  return grant;
}

}  // namespace accrual

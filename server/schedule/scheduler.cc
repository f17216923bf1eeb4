#include "server/schedule/scheduler.h"

#include <absl/algorithm/container.h>

#include <set>
#include <tuple>

#include "common/tensor/sum_tree.h"

namespace accrual {
namespace {

// Workers this close to the fastest count as equal, or noise would cut rounds into odd leases.
constexpr double kSamePace = 1.2;
// A worker that was too slow for any slot gets another chance after this many times its time for a
// slot. While it stays slow, the wait doubles up to these seconds, if it is shorter.
constexpr double kRetrialTurns = 50;
constexpr double kRetrialSeconds = 5;
// A lease is overdue after this many times what it should take, and this much more.
constexpr double kOverdueFactor = 2;
constexpr double kOverdueSeconds = 0.1;
// Or after this, while nothing has been measured.
constexpr double kUnmeasuredSeconds = 30;
constexpr int kMaxWorkerFailures = 3;
constexpr size_t kMaxUnitFailures = 16;

// Fixed by the job, so that the validation loss does not depend on the workers.
int64_t SliceRows(int64_t rows, int64_t batch) {
  constexpr int64_t kMaxSlices = 1024;
  return batch * std::max<int64_t>(8, (rows + batch * kMaxSlices - 1) / (batch * kMaxSlices));
}

}  // namespace

Scheduler::Scheduler(const Plan& plan, int64_t validation_rows, const Start& start)
    : plan_(plan),
      validation_rows_(validation_rows),
      slice_rows_(SliceRows(validation_rows, plan.job().training().batch_size())),
      slots_(plan.slots()),
      slices_((validation_rows + slice_rows_ - 1) / slice_rows_),
      next_id_(start.first_lease) {
  for (int slot = 0; slot < plan.slots(); ++slot) {
    slots_[slot].round = plan.NextRound(start.rounds.empty() ? 0 : start.rounds[slot], slot);
    ++slots_on_round_[slots_[slot].round];
  }
}

void Scheduler::AddWorker(WorkerId worker, int lanes) {
  workers_[worker] = {.lanes = lanes};
  lanes_ += lanes;
}

std::optional<Grant> Scheduler::RemoveWorker(WorkerId worker) {
  std::optional<Grant> given_up;
  for (const Grant& grant : HeldBy(worker)) {
    Release(grant.id);
    if (grant.superseded) continue;
    for (Unit& unit : UnitsOf(grant)) {
      if (unit.holders == 0 && ++unit.losses == kMaxLosses) given_up = grant;
    }
  }
  if (const auto gone = workers_.extract(worker)) lanes_ -= gone.mapped().lanes;
  return given_up;
}

std::vector<Grant> Scheduler::Dispatch(int64_t version, double now) {
  std::vector<Grant> grants;
  const v1::Training& training = plan_.job().training();
  if (finished()) return grants;
  // All open slots are leased. This is the usual case, and must not cost a scan of the slots.
  if (training.consistency() == v1::Training::BSP && !validating() &&
      slots_held_ == slots_on_round_.begin()->second) {
    return grants;
  }
  UpdatePaces();
  if (validating()) {
    FillIdleLanes(validating_kind_, 0, version, now, grants);
  } else if (training.consistency() == v1::Training::BSP) {
    AssignRound(version, now, grants);
  } else {
    int64_t last_round = plan_.rounds() - 1;
    if (training.has_max_staleness()) {
      last_round = std::min(last_round, slowest_round() + training.max_staleness());
    }
    FillIdleLanes(v1::Lease::TRAIN, last_round, version, now, grants);
  }
  return grants;
}

void Scheduler::UpdatePaces() {
  best_pace_.reset();
  for (auto& [id, worker] : workers_) {
    const std::optional<double> pace = worker.pace.value();
    if (!pace) continue;
    const double turn = *pace * static_cast<double>(plan_.ExamplesOf(0, 0));
    // A slot that moves costs a stream a seek, so there the wait is long from the start.
    const double wait =
        std::max(kRetrialTurns * turn, plan_.stream() ? kRetrialSeconds : worker.retrial_seconds);
    if (worker.load == 0 && latest_sample_at_ - worker.pace.measured_at() > wait) {
      worker.pace = {};
      worker.retrial_seconds = std::min(2 * wait, kRetrialSeconds);
    } else {
      best_pace_ = std::min(*pace, best_pace_.value_or(*pace));
    }
  }
}

// A new worker counts as the fastest, so that it gets work at once.
double Scheduler::PaceOf(const Worker& worker) const {
  const double best = best_pace_.value_or(1);
  const double pace = worker.pace.value().value_or(best);
  return pace < kSamePace * best ? best : pace;
}

bool Scheduler::Untried(const Unit& unit) const {
  return std::ranges::any_of(workers_, [&](const auto& entry) {
    return !absl::c_linear_search(unit.failed_on, entry.first);
  });
}

bool Scheduler::MayTake(WorkerId worker, const Unit& unit) const {
  return workers_.at(worker).late == 0 &&
         !(absl::c_linear_search(unit.failed_on, worker) && Untried(unit));
}

std::optional<WorkerId> Scheduler::BestIdle(const Unit& unit,
                                            std::span<const WorkerId> except) const {
  std::optional<std::tuple<double, int, WorkerId>> best;
  for (const auto& [id, worker] : workers_) {
    if (worker.load >= worker.lanes || !MayTake(id, unit) || absl::c_linear_search(except, id)) {
      continue;
    }
    const std::tuple bid(PaceOf(worker), worker.load, id);
    best = std::min(bid, best.value_or(bid));
  }
  return best ? std::optional(std::get<2>(*best)) : std::nullopt;
}

void Scheduler::AssignRound(int64_t version, double now, std::vector<Grant>& grants) {
  std::map<std::vector<WorkerId>, std::vector<int>> open;  // By who has failed at them.
  for (int slot = 0; slot < plan_.slots(); ++slot) {
    const Unit& unit = slots_[slot];
    if (unit.round == slowest_round() && unit.holders == 0) open[unit.failed_on].push_back(slot);
  }
  for (const auto& [failed_on, slots] : open) AssignSlots(slots, version, now, grants);
}

// Gives each worker a run of consecutive slots. While the workers and their speeds stay the same,
// so do their slots.
void Scheduler::AssignSlots(std::span<const int> slots, int64_t version, double now,
                            std::vector<Grant>& grants) {
  // Each slot goes to whoever would finish it first.
  const auto bid = [&](WorkerId id, int load) {
    const Worker& worker = workers_.at(id);
    const int turns = load / worker.lanes + 1;
    return std::tuple(turns * PaceOf(worker), load, id);
  };
  std::set<std::tuple<double, int, WorkerId>> bids;
  for (const auto& [id, worker] : workers_) {
    if (MayTake(id, slots_[slots.front()])) bids.insert(bid(id, worker.load));
  }
  std::map<WorkerId, size_t> shares;
  for (size_t i = 0; i < slots.size() && !bids.empty(); ++i) {
    const auto [finish, load, id] = bids.extract(bids.begin()).value();
    ++shares[id];
    bids.insert(bid(id, load + 1));
  }

  // A codec that rounds must see the same values, whoever holds which slots.
  const v1::Training& training = plan_.job().training();
  const bool sums =
      training.accrue() && (training.compression() == v1::Training::Compression::NONE ||
                            training.compression() == v1::Training::Compression::TOPK);
  for (auto [id, share] : shares) {
    while (share > 0) {
      size_t run = 1;
      while (sums && run < share && slots[run] == slots[run - 1] + 1) {
        ++run;
      }
      const int count =
          LargestTreeNode(slots[0], static_cast<int>(run), plan_.SlotsIn(slowest_round()));
      grants.push_back(Lease({.worker = id,
                              .version = version,
                              .first = slots[0],
                              .count = count,
                              .granted_at = now}));
      slots = slots.subspan(count);
      share -= count;
    }
  }
}

// One unit for each idle lane, those furthest behind to the fastest. Any more would wait, and grow
// stale.
void Scheduler::FillIdleLanes(v1::Lease::Kind kind, int64_t last_round, int64_t version, double now,
                              std::vector<Grant>& grants) {
  const std::span<const Unit> units = UnitsOf(kind);
  std::vector<std::pair<int64_t, int>> open;
  for (int i = 0; std::cmp_less(i, units.size()); ++i) {
    if (units[i].holders == 0 && units[i].round <= last_round) open.emplace_back(units[i].round, i);
  }
  std::ranges::sort(open);
  for (const auto& [round, index] : open) {
    if (const std::optional<WorkerId> worker = BestIdle(units[index], {})) {
      grants.push_back(Lease({.worker = *worker,
                              .kind = kind,
                              .version = version,
                              .first = index,
                              .granted_at = now}));
    } else if (units[index].failed_on.empty()) {
      return;
    }
  }
}

std::vector<Grant> Scheduler::RepeatOverdue(int64_t version, double now) {
  std::vector<Grant> grants;
  UpdatePaces();
  const v1::Lease::Kind kind = validating() ? validating_kind_ : v1::Lease::TRAIN;
  struct Work {
    int count = 0;
    std::vector<WorkerId> holders;
    bool overdue = true;
  };
  std::map<int, Work> held;  // By first unit.
  for (const auto& [id, grant] : grants_) {
    if (grant.superseded || grant.kind != kind) continue;
    Work& work = held[grant.first];
    work.count = grant.count;
    work.holders.push_back(grant.worker);
    work.overdue &= now > grant.due_at;
  }
  for (const auto& [first, work] : held) {
    if (!work.overdue) continue;
    if (const std::optional<WorkerId> worker = BestIdle(UnitsOf(kind)[first], work.holders)) {
      grants.push_back(Lease({.worker = *worker,
                              .kind = kind,
                              .version = version,
                              .first = first,
                              .count = work.count,
                              .granted_at = now}));
    }
  }
  return grants;
}

Grant Scheduler::Repeat(Grant done, std::span<const WorkerId> candidates, double now) {
  done.worker = std::ranges::min(candidates, {}, [&](WorkerId id) {
    const Worker& worker = workers_.at(id);
    const int turns = (worker.load + done.count + worker.lanes - 1) / worker.lanes;
    return turns * PaceOf(worker);
  });
  done.granted_at = now;
  done.superseded = true;
  done.seeks = plan_.stream();
  return Register(done);
}

void Scheduler::MarkLate(int64_t lease) {
  Grant& grant = grants_.at(lease);
  if (!std::exchange(grant.late, true)) ++workers_.at(grant.worker).late;
}

void Scheduler::SkipTo(int64_t round) {
  for (Unit& unit : slots_) unit.round = round;
  slots_on_round_ = {{round, plan_.slots()}};
}

v1::Lease Scheduler::Describe(const Grant& grant, int lookahead) const {
  v1::Lease lease;
  lease.set_id(grant.id);
  lease.set_kind(grant.kind);
  lease.set_version(grant.version);
  lease.set_round(grant.round);
  if (grant.kind == v1::Lease::TRAIN) {
    // A local pass has minibatches of its own to load ahead.
    const int64_t in_round = int64_t{grant.turns} * plan_.job().training().push_every();
    const auto ahead = static_cast<int>(in_round > 0 ? (lookahead + in_round - 1) / in_round : 0);
    for (int slot = grant.first; slot < grant.first + grant.count; ++slot) {
      *lease.add_assignments() = plan_.Assign(grant.round, slot, ahead);
    }
  } else if (grant.kind == v1::Lease::VALIDATE) {
    v1::Assignment& assignment = *lease.add_assignments();
    for (int64_t i = 0; i < RowsIn(grant.first); ++i)
      assignment.add_rows(grant.first * slice_rows_ + i);
  }
  return lease;
}

const Grant* Scheduler::Find(WorkerId worker, int64_t lease) const {
  const auto found = grants_.find(lease);
  return found != grants_.end() && found->second.worker == worker ? &found->second : nullptr;
}

std::vector<Grant> Scheduler::HeldBy(WorkerId worker) const {
  std::vector<Grant> held;
  for (const auto& [id, grant] : grants_) {
    if (grant.worker == worker) held.push_back(grant);
  }
  return held;
}

std::vector<WorkerId> Scheduler::Complete(int64_t lease, double now) {
  const Grant grant = Release(lease);
  // In an epoch's short last round, the transfer would be mistaken for slowness.
  const int64_t examples = plan_.ExamplesOf(grant.round, grant.first);
  if (grant.kind == v1::Lease::TRAIN && 2 * examples >= plan_.ExamplesOf(0, 0) && !grant.seeks &&
      now > grant.granted_at) {
    const double sample = (now - grant.granted_at) / static_cast<double>(grant.turns * examples);
    Worker& worker = workers_.at(grant.worker);
    worker.pace.Add(sample, now);
    if (worker.pace.settled() && !grant.superseded) worker.retrial_seconds = 0;
    latest_sample_ = sample;
    latest_sample_at_ = now;
  }
  if (grant.superseded) return {};

  std::set<WorkerId> failed;
  for (const Unit& unit : UnitsOf(grant))
    failed.insert(unit.failed_on.begin(), unit.failed_on.end());
  std::vector<WorkerId> faulty;
  for (const WorkerId id : failed) {
    if (id != grant.worker && HasWorker(id) && ++workers_.at(id).failures == kMaxWorkerFailures) {
      faulty.push_back(id);
    }
  }
  if (UnitsOf(grant).front().holders > 0) Supersede(grant, now);
  Advance(grant);
  return faulty;
}

void Scheduler::Supersede(const Grant& done, double now) {
  for (auto& [id, grant] : grants_) {
    if (grant.superseded || grant.kind != done.kind || grant.first != done.first) continue;
    grant.superseded = true;
    grant.late = now > grant.due_at;
    if (grant.late) ++workers_.at(grant.worker).late;
    if (grant.kind == v1::Lease::TRAIN) --training_leases_;
  }
}

void Scheduler::Advance(const Grant& done) {
  if (done.kind != v1::Lease::TRAIN) {
    UnitsOf(done).front() = {.round = 1};
    --units_left_;
    return;
  }
  for (int slot = done.first; slot < done.first + done.count; ++slot) {
    if (slots_[slot].holders > 0) --slots_held_;
    slots_[slot] = {.round = plan_.NextRound(done.round + 1, slot), .last_holder = done.worker};
    ++slots_on_round_[slots_[slot].round];
    if (--slots_on_round_[done.round] == 0) slots_on_round_.erase(done.round);
  }
}

void Scheduler::Begin(v1::Lease::Kind kind) {
  validating_kind_ = kind;
  std::ranges::fill(UnitsOf(kind), Unit{});
  units_left_ = static_cast<int>(UnitsOf(kind).size());
}

bool Scheduler::Retry(int64_t lease, int tries) {
  const Grant grant = Release(lease);
  if (grant.superseded) return true;
  bool may_retry = true;
  for (Unit& unit : UnitsOf(grant)) {
    unit.failed_on.push_back(grant.worker);
    const size_t failures = unit.failed_on.size();
    if (std::cmp_less(failures, tries) || unit.holders > 0) continue;
    if (failures >= kMaxUnitFailures || !Untried(unit)) may_retry = false;
  }
  return may_retry;
}

double Scheduler::ExamplesPerSecond(WorkerId worker) const {
  const Worker& found = workers_.at(worker);
  const std::optional<double> pace = found.pace.value();
  return pace ? found.lanes / *pace : 0;
}

std::vector<int> Scheduler::SlotsOf(WorkerId worker) const {
  std::vector<int> slots;
  for (int slot = 0; slot < plan_.slots(); ++slot) {
    if (slots_[slot].last_holder == worker) slots.push_back(slot);
  }
  return slots;
}

Grant Scheduler::Lease(Grant grant) {
  for (Unit& unit : UnitsOf(grant)) {
    if (unit.holders++ == 0 && grant.kind == v1::Lease::TRAIN) ++slots_held_;
    grant.seeks |=
        plan_.stream() && grant.kind == v1::Lease::TRAIN && unit.last_holder != grant.worker;
    unit.last_holder = grant.worker;
  }
  if (grant.kind == v1::Lease::TRAIN) ++training_leases_;
  grant.round = UnitsOf(grant).front().round;
  return Register(grant);
}

Grant Scheduler::Register(Grant grant) {
  Worker& worker = workers_.at(grant.worker);
  worker.load += grant.count;
  grant.id = next_id_++;
  grant.turns = (worker.load + worker.lanes - 1) / worker.lanes;
  std::optional<double> pace = best_pace_ ? PaceOf(worker) : latest_sample_;
  // Training says nothing of the time that these take.
  if (grant.kind == v1::Lease::SCORE || grant.seeks) pace.reset();
  const auto examples = static_cast<double>(
      grant.turns * (grant.kind == v1::Lease::TRAIN ? plan_.ExamplesOf(0, 0) : slice_rows_));
  grant.due_at = grant.granted_at +
                 (pace ? kOverdueFactor * examples * *pace + kOverdueSeconds : kUnmeasuredSeconds);
  return grants_[grant.id] = grant;
}

Grant Scheduler::Release(int64_t lease) {
  const Grant grant = grants_.extract(lease).mapped();
  Worker& worker = workers_.at(grant.worker);
  worker.load -= grant.count;
  if (grant.late) --worker.late;
  if (!grant.superseded) {
    for (Unit& unit : UnitsOf(grant)) {
      if (--unit.holders == 0 && grant.kind == v1::Lease::TRAIN) --slots_held_;
    }
    if (grant.kind == v1::Lease::TRAIN) --training_leases_;
  }
  return grant;
}

}  // namespace accrual

#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "proto/wire.pb.h"
#include "server/schedule/plan.h"

namespace accrual {

using WorkerId = int64_t;

// A lease as the scheduler keeps it.
struct Grant {
  int64_t id = 0;
  WorkerId worker = 0;
  v1::Lease::Kind kind = v1::Lease::TRAIN;
  int64_t version = 0;
  int64_t round = 0;
  // Slots, or one slice of the validation rows, or the scoring of all slices.
  int first = 0;
  int count = 1;
  double granted_at = 0;
  double due_at = 0;
  // The assignments that a lane of the worker has to run in a row until this lease is done.
  int turns = 1;
  // Another worker has done the same work, so the answer is of no use.
  bool superseded = false;
  bool late = false;  // It was overdue by then.
  // The worker has to find its place in a stream first, which can take any time.
  bool seeks = false;
};

// The seconds that one of a worker's lanes takes for an example, transfers included. A median, so
// that neither a warm-up nor one outlier costs a worker its slots.
class Pace {
 public:
  void Add(double sample, double now) {
    if (samples_.size() == kWindow) samples_.erase(samples_.begin());
    samples_.push_back(sample);
    measured_at_ = now;
    if (samples_.size() < 2) return;
    std::vector<double> sorted = samples_;
    std::ranges::sort(sorted);
    value_ = sorted[(sorted.size() - 1) / 2];
  }

  // Empty until there are two samples.
  std::optional<double> value() const { return value_; }
  bool settled() const { return samples_.size() == kWindow; }
  double measured_at() const { return measured_at_; }

 private:
  static constexpr size_t kWindow = 5;

  std::vector<double> samples_;
  std::optional<double> value_;
  double measured_at_ = 0;
};

// Decides who computes what, and when. A plain state machine: it sees no tensors and no network,
// and is told the time in seconds.
//
// Each slot works through its rounds in order, and may be at most a bound ahead of the slowest:
// 0 under BSP, which makes the barrier. Training waits for a validation and its scoring.
class Scheduler {
 public:
  // Where to begin.
  struct Start {
    std::vector<int64_t> rounds;  // By slot; none means 0.
    int64_t first_lease = 1;
  };

  // An assignment is given up once this many workers in a row were lost while they held it.
  static constexpr int kMaxLosses = 20;

  Scheduler(const Plan& plan, int64_t validation_rows, const Start& start);

  void AddWorker(WorkerId worker, int lanes);
  // Its leases go back to be granted again. Returns one that has reached kMaxLosses, if any.
  std::optional<Grant> RemoveWorker(WorkerId worker);

  // Both require that it is not validating.
  void BeginValidation() { Begin(v1::Lease::VALIDATE); }
  void BeginScoring() { Begin(v1::Lease::SCORE); }

  // Leases out all that can start now, on that version of the weights.
  std::vector<Grant> Dispatch(int64_t version, double now);
  // Leases overdue work out again, to idle workers. The first answer counts.
  std::vector<Grant> RepeatOverdue(int64_t version, double now);
  // For an audit: leases work that is done to whichever of the candidates would finish it first.
  // The grant counts as superseded from the start.
  Grant Repeat(Grant done, std::span<const WorkerId> candidates, double now);
  // Of such a grant: its worker gets no more work until it has answered.
  void MarkLate(int64_t lease);
  // `lookahead` is the worker's, as in Ready.
  v1::Lease Describe(const Grant& grant, int lookahead = 0) const;
  // For the end of a stream's epoch. Requires that all slots are on one round, and none is leased.
  void SkipTo(int64_t round);

  // Null unless the worker holds that lease. Valid until the next change.
  const Grant* Find(WorkerId worker, int64_t lease) const;
  std::vector<Grant> HeldBy(WorkerId worker) const;
  // Returns the workers that have now failed too often at work that others could do.
  std::vector<WorkerId> Complete(int64_t lease, double now);
  // Takes the work back, to be tried elsewhere. Returns false if it has already failed at least
  // `tries` times, and on every worker or on many.
  bool Retry(int64_t lease, int tries);

  bool HasWorker(WorkerId worker) const { return workers_.contains(worker); }
  bool IsLate(WorkerId worker) const { return workers_.at(worker).late > 0; }
  int workers() const { return static_cast<int>(workers_.size()); }
  // The slots and slices that the worker holds.
  int LoadOf(WorkerId worker) const { return workers_.at(worker).load; }
  // Those of all workers that can be busy at once.
  int64_t lanes() const { return std::min<int64_t>(lanes_, plan_.slots()); }
  // With all lanes busy; 0 until it is measured.
  double ExamplesPerSecond(WorkerId worker) const;
  // Those whose latest lease was its own.
  std::vector<int> SlotsOf(WorkerId worker) const;

  int64_t slowest_round() const { return slots_on_round_.begin()->first; }
  int64_t epochs_trained() const { return slowest_round() / plan_.rounds_per_epoch(); }
  int validation_slices() const { return static_cast<int>(slices_.size()); }
  int64_t RowsIn(int slice) const {
    return std::min(slice_rows_, validation_rows_ - slice * slice_rows_);
  }
  bool validating() const { return units_left_ > 0; }
  bool training_in_flight() const { return training_leases_ > 0; }
  bool finished() const { return slowest_round() == plan_.rounds() && !validating(); }

 private:
  // A slot, a slice or the scoring. The leases that hold one all cover the same units.
  struct Unit {
    int64_t round = 0;  // The next one to do. All but slots are on 1 when they are done.
    int holders = 0;
    WorkerId last_holder = -1;
    // Both are about this round.
    std::vector<WorkerId> failed_on = {};
    int losses = 0;
  };
  struct Worker {
    int lanes = 1;
    int load = 0;      // Units leased.
    int late = 0;      // Leases. It may be frozen, so it gets no more until it has answered them.
    int failures = 0;  // At work that another worker then completed.
    Pace pace = {};
    double retrial_seconds = 0;  // The least that it waits if it is too slow for any slot.
  };

  std::span<Unit> UnitsOf(v1::Lease::Kind kind) {
    if (kind == v1::Lease::SCORE) return {&scoring_, 1};
    return kind == v1::Lease::TRAIN ? slots_ : slices_;
  }
  std::span<Unit> UnitsOf(const Grant& grant) {
    return UnitsOf(grant.kind).subspan(grant.first, grant.count);
  }

  void UpdatePaces();
  double PaceOf(const Worker& worker) const;
  bool Untried(const Unit& unit) const;
  bool MayTake(WorkerId worker, const Unit& unit) const;
  std::optional<WorkerId> BestIdle(const Unit& unit, std::span<const WorkerId> except) const;

  void AssignRound(int64_t version, double now, std::vector<Grant>& grants);
  void AssignSlots(std::span<const int> slots, int64_t version, double now,
                   std::vector<Grant>& grants);
  void FillIdleLanes(v1::Lease::Kind kind, int64_t last_round, int64_t version, double now,
                     std::vector<Grant>& grants);
  Grant Lease(Grant grant);
  Grant Register(Grant grant);
  Grant Release(int64_t lease);
  void Supersede(const Grant& done, double now);
  void Advance(const Grant& done);
  void Begin(v1::Lease::Kind kind);

  const Plan& plan_;
  const int64_t validation_rows_;
  const int64_t slice_rows_;
  std::vector<Unit> slots_;
  std::map<int64_t, int> slots_on_round_;  // How many, by round.
  int slots_held_ = 0;
  std::vector<Unit> slices_;
  Unit scoring_;
  v1::Lease::Kind validating_kind_ = v1::Lease::VALIDATE;
  int units_left_ = 0;  // Of that kind.
  std::map<WorkerId, Worker> workers_;
  int64_t lanes_ = 0;
  std::optional<double> best_pace_;  // As of UpdatePaces.
  std::optional<double> latest_sample_;
  double latest_sample_at_ = 0;
  std::map<int64_t, Grant> grants_;  // By id.
  int training_leases_ = 0;          // That are not superseded.
  int64_t next_id_;
};

}  // namespace accrual

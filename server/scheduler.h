#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "proto/wire.pb.h"
#include "server/plan.h"

namespace accrual {

using WorkerId = int64_t;

// A lease as the scheduler keeps it.
struct Grant {
  int64_t id = 0;
  WorkerId worker = 0;
  v1::Lease::Kind kind = v1::Lease::TRAIN;
  int64_t version = 0;
  int64_t round = 0;
  // Slots, or one slice of the validation rows.
  int first = 0;
  int count = 1;
};

// Decides who computes what, and when. A plain state machine: it sees no tensors and no network.
//
// Each slot works through its rounds in order, and may be at most a bound ahead of the slowest:
// 0 under BSP, which makes the barrier. After each epoch, training waits for the validation.
class Scheduler {
 public:
  Scheduler(const Plan& plan, int64_t validation_rows);

  void AddWorker(WorkerId worker, int lanes);
  // Its leases go back to be granted again.
  void RemoveWorker(WorkerId worker);

  // Leases out all that can start now, on that version of the weights.
  std::vector<Grant> Dispatch(int64_t version);
  v1::Lease Describe(const Grant& grant) const;

  // Null unless the worker holds that lease. Valid until the next change.
  const Grant* Find(WorkerId worker, int64_t lease) const;
  void Complete(int64_t lease);
  // Takes the work back, to be tried elsewhere. Returns false if it had failed before.
  bool Retry(int64_t lease);

  int64_t epochs_trained() const { return slowest_round() / plan_.rounds_per_epoch(); }
  int validation_slices() const { return static_cast<int>(slices_.size()); }
  bool validating() const { return slices_left_ > 0; }
  bool training_in_flight() const { return training_leases_ > 0; }
  bool finished() const { return slowest_round() == plan_.rounds() && !validating(); }

 private:
  // A slot, or a slice of the validation rows.
  struct Unit {
    int64_t round = 0;  // The next one to do. A slice is on 1 when it is done.
    bool leased = false;
    std::optional<WorkerId> failed_on;
  };
  struct Worker {
    int lanes = 1;
    int load = 0;  // Units leased.
  };

  int64_t slowest_round() const { return slots_on_round_.begin()->first; }
  std::vector<Unit>& UnitsOf(v1::Lease::Kind kind) {
    return kind == v1::Lease::TRAIN ? slots_ : slices_;
  }
  void DealRound(int64_t version, std::vector<Grant>& grants);
  void FillIdleLanes(v1::Lease::Kind kind, int64_t version, int64_t last_round,
                     std::vector<Grant>& grants);
  bool Avoids(const Unit& unit, WorkerId worker) const;
  Grant Lease(WorkerId worker, v1::Lease::Kind kind, int64_t version, int first, int count);
  Grant Release(int64_t lease);

  const Plan& plan_;
  const int64_t validation_rows_;
  const int64_t slice_rows_;
  std::vector<Unit> slots_;
  std::map<int64_t, int> slots_on_round_;  // How many, by round.
  std::vector<Unit> slices_;
  int slices_left_ = 0;
  std::map<WorkerId, Worker> workers_;
  std::map<int64_t, Grant> grants_;  // By id.
  int training_leases_ = 0;
  int64_t next_id_ = 1;
};

}  // namespace accrual

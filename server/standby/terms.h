#pragma once

#include <absl/status/status.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "proto/standby.pb.h"
#include "server/event.h"

namespace accrual {

// Whether servers settle by terms who holds the shard in this folder.
bool HasTerms(const Disk& disk, int shard);

// Fails with kNotFound if there is none.
absl::StatusOr<v1::Term> ReadTerm(const Disk& disk, int shard, int64_t number);

// One server's dealings with the terms of its shard. Whoever has created the newest term is the
// shard's primary, and keeps showing in the store that it is alive. All of that runs on
// Runtime::later, so a busy server does not look dead, and each step ends with an event::Tick.
class Terms : public std::enable_shared_from_this<Terms> {
 public:
  struct View {
    v1::Term newest;        // With the number 0 if there is none.
    bool read = false;      // The store has answered.
    absl::Status error;     // Of the latest step.
    bool claiming = false;  // See Claim.
    bool held = false;      // The newest term was this server's,
    bool lost = false;      // and now it is another's.
    // Of another holder: it has ended, it has shown that it is alive, and for how long it has not.
    bool released = false;
    bool alive = false;
    double silent_seconds = 0;
  };

  // `own` has all but `number` and `paired`. `runtime` must outlive its tasks.
  Terms(const Runtime& runtime, int shard, v1::Term own)
      : runtime_(runtime), shard_(shard), own_(std::move(own)) {}

  const v1::Term& own() const { return own_; }
  View view() const;

  // From now on, the view follows the store.
  void Follow();
  // Tries to create that term. If it must `insist`, it goes on until it or another server has.
  void Claim(int64_t number, bool paired, bool insist);
  // The next term is for a standby that has the state. So Release will not invite any other server.
  void LeaveToStandby() { left_to_standby_ = true; }
  // Once the server has written its last file. Returns whether another has taken over.
  bool Release();

 private:
  struct PendingClaim {
    v1::Term term;
    bool insist = false;
  };

  // In place of any step that was scheduled.
  void ScheduleLocked(double seconds);
  bool Step(int64_t step);
  absl::Status TryClaim(const PendingClaim& claim);
  absl::Status ReadNewest();
  absl::Status ShowAlive(const View& view);
  absl::Status WatchHolder(const View& view);
  std::string FileOf(std::string_view name) const;

  const Runtime& runtime_;
  const int shard_;
  const v1::Term own_;
  bool left_to_standby_ = false;

  std::mutex step_mutex_;  // Held during a step. It guards the next four.
  bool stopped_ = false;
  int64_t beats_ = 0;
  std::optional<std::string> last_beat_;  // Of the newest term's holder.
  double watched_at_ = 0;

  mutable std::mutex mutex_;  // Guards the rest, and is never held while the store is asked.
  View view_;
  std::optional<PendingClaim> claim_;
  int64_t next_step_ = 0;
};

}  // namespace accrual

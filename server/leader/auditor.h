#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "server/schedule/scheduler.h"
#include "server/shard/worker_table.h"

namespace accrual {

// Whether the job's work can be repeated bit for bit, and is to be.
bool IsAudited(const v1::Job& job);

// Has other workers repeat some rounds' leases, and compares the hashes of what the shards receive.
// The round's update is held meanwhile, so the repeats see the same weights and rows, and a result
// that proves wrong never reaches the model.
class Auditor {
 public:
  // As it was when it got the work, since it may have left by the end.
  struct Identity {
    WorkerId id = 0;
    std::string name;
    uint64_t process = 0;
    uint64_t host = 0;
  };

  // The references must outlive it. It counts its rounds in `record`.
  Auditor(const Plan& plan, Scheduler& scheduler, WorkerTable& workers, int shards,
          v1::Record& record);

  // For each contribution that is added. Returns whether its round is audited.
  bool OnAdded(const Grant& grant, double now);
  // For one that is discarded. Returns whether its hash is wanted.
  bool OnRepeated(int64_t lease);

  void OnHash(const v1::Report::Hashed& hashed);
  // Call it once the round's update is due. Returns the repeats to send.
  std::vector<Grant> Advance(double now);

  // Whether the round's update must wait. For ever, once a worker is faulty.
  bool open() const { return open_; }
  const std::optional<Identity>& faulty() const { return faulty_; }
  // Why the work cannot be repeated, once it has found that.
  std::optional<std::string> TakeDoubt() { return std::exchange(doubt_, std::nullopt); }

 private:
  struct Opinion {
    Identity worker;
    int64_t lease = 0;
    double due_at = 0;
    bool answered = false;
    int shards_left = 0;
    uint64_t hash = 0;
  };
  struct Check {
    Grant work;
    std::string platform;
    std::vector<Opinion> opinions;  // The first is that of the work itself.
    int asked = 0;
    bool disputed = false;
  };

  bool Chooses(int64_t round, double now);
  Opinion OpinionOf(const Grant& grant) const;
  Opinion* Find(int64_t lease);
  // Returns whether the check has ended.
  bool Advance(Check& check, double now, std::vector<Grant>& grants);
  bool Resolve(Check& dispute, double now, std::vector<Grant>& grants);
  std::vector<WorkerId> Others(const Check& check) const;
  bool Ask(Check& check, const std::vector<WorkerId>& candidates, double now,
           std::vector<Grant>& grants);
  void GiveUp(const std::string& reason);

  const Plan& plan_;
  Scheduler& scheduler_;
  WorkerTable& workers_;
  const int shards_;
  v1::Record& record_;
  const bool enabled_;
  int64_t round_ = -1;
  std::optional<double> round_began_at_;
  bool open_ = false;
  std::list<Check> checks_;
  std::optional<double> waiting_since_;
  bool compared_ = false;
  double debt_seconds_ = 0;  // What audits have taken beyond their share of the time.
  std::optional<Identity> faulty_;
  std::optional<std::string> doubt_;
};

}  // namespace accrual

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/job/job.h"
#include "server/event.h"

namespace accrual {

// Shard 0, until a worker's script has completed its job. A Leader then takes over.
class ScriptWaiter : public StateMachine {
 public:
  struct Options {
    std::optional<int> default_slots;
    // The folder of a job, given its script's `out`.
    std::function<std::unique_ptr<Disk>(const v1::Job&, const std::string& out)> open_folder;
    bool overwrite = false;
    std::optional<double> worker_timeout;
    int shards = 1;
  };

  // `job` must outlive it. It is complete once the outcome is OK.
  ScriptWaiter(JobFile& job, Clock clock, Options options)
      : job_(job), clock_(std::move(clock)), options_(std::move(options)), began_at_(clock_()) {}

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }

  // The script's output folder, if it names one.
  const std::string& out() const { return out_; }
  // The events of the streams that are open, for the leader.
  std::vector<Event> TakeEvents() { return std::exchange(events_, {}); }

 private:
  absl::Status Complete(const v1::Hello& hello);

  JobFile& job_;
  const Clock clock_;
  const Options options_;
  const double began_at_;
  std::string out_;
  std::vector<Event> events_;
  std::optional<absl::Status> outcome_;
};

}  // namespace accrual

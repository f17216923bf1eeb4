#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/schedule/plan.h"
#include "server/simulation/leader_finder.h"

namespace accrual::simulation {

// A job small enough to run thousands of times a minute. Its model has several tensors, so that
// shards can split it, and each tensor has an element for every row.
struct ToyJob {
  static constexpr int kRows = 22;
  static constexpr int kValidationRows = 20;
  static constexpr int kTensorSize = 24;
  static constexpr int kTensors = 6;

  // Draws the settings.
  explicit ToyJob(uint64_t seed);

  // An assignment's contribution, with its share.
  HostBuffer Compute(const v1::Assignment& assignment, const HostBuffer& weights) const;
  // What it looks up in a table. The first has a key for each row, and the second one for several.
  static Lookup LookupOf(const v1::Assignment& assignment, int table);
  // Its gradients of those keys' rows, with its share.
  RowSet ComputeRows(const v1::Assignment& assignment, const RowSet& pulled) const;

  std::vector<std::string> settings;
  v1::Job job;
  v1::Graph graph;
  // Each use of a row adds 1 to its weight in every tensor and to its row of the one table.
  // Otherwise the gradients depend on the weights and the seed, and so the result on every bit of
  // the way.
  bool counts = false;
};

// A worker written from docs/protocol.md. It checks the weights that it is sent, and can misbehave.
class ToyWorker {
 public:
  // The references must outlive the worker.
  ToyWorker(World& world, const ToyJob& job, Dialer dial, std::vector<std::string> leaders,
            int number);

  const ProcessPtr& process() const { return process_; }
  // The status with which the server ended its session; empty while it still works.
  const std::optional<absl::Status>& end() const { return end_; }

  // Sends its latest answer again, even if that is of an old incarnation.
  void Repeat();
  void PutNanInNextAnswer() { put_nan_ = true; }
  // From now on, one in so many of its contributions has a wrong bit.
  void FlipBits(int one_in) { flips_one_in_ = one_in; }
  const std::string& name() const { return name_; }

 private:
  struct Session;
  struct Answer {
    v1::ClientMessage message;
    v1::Slots slots;
    HostBuffer sum;
    RowSet rows;
  };
  struct Work;

  void Join();
  void OnMessage(const std::shared_ptr<Session>& session, int shard, v1::ServerMessage message,
                 HostBuffer weights);
  void TakeSeat(const std::shared_ptr<Session>& session, const v1::Seat& seat);
  void OnEnd(const absl::Status& status);
  void StartLeases();
  void Pull(const std::shared_ptr<Work>& work);
  void OnPulled(const v1::Pulled& pulled);
  void Run(const Work& work);
  bool HasWrongRows(const Work& work) const;
  void CheckWeights(const v1::Lease& lease, const HostBuffer& weights) const;
  Answer Compute(const Work& work);
  void Push(const Answer& answer) const;

  World& world_;
  const ToyJob& job_;
  const Plan plan_;
  const Dialer dial_;
  const ProcessPtr process_ = std::make_shared<Process>();
  const int number_;
  const std::string name_;  // Of its host too.
  LeaderFinder finder_;
  const double seconds_per_slot_;
  std::vector<double> lanes_free_at_;
  std::shared_ptr<Session> session_;
  uint64_t run_ = 0;
  std::optional<Answer> latest_;
  bool put_nan_ = false;
  int flips_one_in_ = 0;
  std::optional<absl::Status> end_;
};

}  // namespace accrual::simulation

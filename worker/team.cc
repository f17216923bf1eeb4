#include "worker/team.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "worker/replica.h"
#include "worker/team_plan.h"

namespace accrual {

struct Team::Task {
  std::vector<v1::Lease> leases;
  std::shared_ptr<ArrivingWeights> weights;
  Stopwatch since_leases;
  TeamPlan plan;
  std::vector<int> arrivals;                   // By meeting.
  std::vector<std::vector<Outcome>> outcomes;  // By lease and assignment.
};

// One rank's side of the work. It lives on that rank's thread.
class Team::Member {
 public:
  Member(Team& team, int rank)
      : team_(team),
        rank_(rank),
        size_(team.workload_.graph.size()),
        device_(*team.hardware_.devices[rank]),
        cache_(device_, team.hardware_.cache),
        replica_(team.workload_.job, team.workload_.graph, team.workload_.datasets(), device_,
                 cache_, team.stop_.get_token(), [&team] { team.NoteProgress(); }),
        weights_(cache_, size_ * sizeof(float)) {}

  absl::Status Serve() {
    while (const std::optional<std::shared_ptr<Task>> task = self().tasks.Pop()) {
      for (const Instruction& instruction : (*task)->plan.programs[rank_])
        RETURN_IF_ERROR(Execute(**task, instruction));
      timer_.reset();
    }
    return absl::OkStatus();
  }

 private:
  Rank& self() const { return team_.ranks_[rank_]; }

  Buffer& BufferAt(size_t index) {
    while (buffers_.size() <= index) buffers_.emplace_back(cache_, weights_.capacity());
    return buffers_[index];
  }

  absl::Status Execute(Task& task, const Instruction& instruction) {
    const StallWatch::Working working(team_.watch(), task.leases[instruction.lease],
                                      task.weights.get());
    Buffer& buffer = BufferAt(instruction.buffer);
    switch (instruction.kind) {
      case Instruction::Kind::kBroadcast:
        return Broadcast(task);
      case Instruction::Kind::kCompute:
        return Compute(task, instruction.lease, instruction.other, buffer);
      case Instruction::Kind::kAdd:
        return Add(buffer, BufferAt(instruction.other));
      case Instruction::Kind::kSend:
      case Instruction::Kind::kReceive:
        return Transfer(task, instruction, buffer);
      case Instruction::Kind::kPush:
        break;
    }
    return Push(task, instruction.lease, buffer);
  }

  // The weights stay on the device for as long as the version does.
  absl::Status TakeWeights(const Task& task, AssignmentTimer& timer) {
    const int64_t version = task.leases.front().version();
    if (std::exchange(version_, version) == version) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Floats arrived, timer.Await(*task.weights, ArrivingWeights::kAll));
    RETURN_IF_ERROR(weights_.Borrow(arrived.data(), weights_.capacity()));
    host_weights_ = arrived;
    return absl::OkStatus();
  }

  absl::Status Broadcast(Task& task) {
    // Every rank waits for them here, so that this counts as the pull of its first assignment.
    AssignmentTimer& timer = timer_.emplace(rank_, task.since_leases);
    RETURN_IF_ERROR(timer.Await(*task.weights, ArrivingWeights::kAll).status());
    if (rank_ == 0) {
      RETURN_IF_ERROR(TakeWeights(task, timer));
    } else {
      RETURN_IF_ERROR(weights_.Release());
      host_weights_ = {};
      version_ = task.leases.front().version();
    }
    ASSIGN_OR_RETURN(const Pins pins,
                     cache_.Pin({rank_ == 0 ? weights_.Read() : weights_.Write()}));
    RETURN_IF_ERROR(team_.Meet(task, 0, static_cast<int>(team_.ranks_.size())));
    return team_.hardware_.collective->Broadcast(rank_, weights_.data(), size_);
  }

  absl::Status Compute(Task& task, int lease_index, int index, Buffer& leaf) {
    const v1::Lease& lease = task.leases[lease_index];
    const v1::Assignment& assignment = lease.assignments(index);
    AssignmentTimer timer = timer_.value_or(AssignmentTimer(rank_, task.since_leases));
    timer_.reset();
    RETURN_IF_ERROR(replica_.Prepare(team_.workload_.DataFor(lease), SelectionOf(assignment)));
    RETURN_IF_ERROR(TakeWeights(task, timer));
    std::vector<Ranked> ranked;
    ASSIGN_OR_RETURN(const PassTotals totals, lease.kind() == v1::Lease::TRAIN
                                                  ? replica_.Train(assignment, weights_, leaf)
                                                  : replica_.Validate(weights_, &ranked));
    --self().load;
    const std::lock_guard lock(team_.mutex_);
    task.outcomes[lease_index][index] = {totals, cache_.TakeStats(),
                                         timer.Stop(replica_.data_seconds()), replica_.weight(),
                                         std::move(ranked)};
    return absl::OkStatus();
  }

  absl::Status Add(Buffer& sum, Buffer& term) {
    ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({sum.Update(), term.Read()}));
    term.Discard();
    return device_.Add(sum.data(), 1, term.data(), sum.data(), size_);
  }

  absl::Status Transfer(Task& task, const Instruction& instruction, Buffer& buffer) {
    const bool send = instruction.kind == Instruction::Kind::kSend;
    ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({send ? buffer.Read() : buffer.Write()}));
    RETURN_IF_ERROR(team_.Meet(task, instruction.meeting, 2));
    Collective& collective = *team_.hardware_.collective;
    if (!send) return collective.Receive(rank_, instruction.other, buffer.data(), size_);
    buffer.Discard();
    return collective.Send(rank_, instruction.other, buffer.data(), size_);
  }

  absl::Status Push(Task& task, int lease_index, Buffer& buffer) {
    const v1::Lease& lease = task.leases[lease_index];
    Floats sum;
    if (lease.kind() == v1::Lease::TRAIN) {
      sum = self().sums.Acquire();
      RETURN_IF_ERROR(buffer.CopyTo(sum.data()));
      buffer.Discard();
    }
    std::vector<Outcome> outcomes;
    {
      const std::lock_guard lock(team_.mutex_);
      outcomes = std::move(task.outcomes[lease_index]);
    }
    outcomes.push_back({{}, cache_.TakeStats()});
    team_.callback_(MakeResult(lease, outcomes, std::move(sum)));
    return absl::OkStatus();
  }

  Team& team_;
  const int rank_;
  const size_t size_;
  Device& device_;
  BufferCache cache_;
  Replica replica_;
  std::optional<AssignmentTimer> timer_;  // From a broadcast to the assignment after it.
  int64_t version_ = -1;
  Floats host_weights_;  // Before the buffer that borrows them.
  Buffer weights_;
  std::deque<Buffer> buffers_;
};

Team::Team(const Workload& workload, const Hardware& hardware, Callback callback)
    : workload_(workload), hardware_(hardware), callback_(std::move(callback)) {
  for (const std::unique_ptr<Device>& device : hardware.devices) {
    ranks_.emplace_back(FloatPool(workload.graph.size(),
                                  [&device](size_t size) { return device->AllocateHost(size); }));
  }
  for (int rank = 0; std::cmp_less(rank, ranks_.size()); ++rank) {
    threads_.emplace_back([this, rank] {
      // The member outlives the report, since its clean-up waits for a device that may be stuck.
      std::optional<Member> member;
      ServeAndReport(
          [&] {
            RETURN_IF_ERROR(hardware_.devices[rank]->BindThread());
            return member.emplace(*this, rank).Serve();
          },
          callback_);
    });
  }
}

Team::~Team() {
  stop_.request_stop();
  for (Rank& rank : ranks_) rank.tasks.Close();
}

void Team::Submit(std::vector<v1::Lease> leases, const std::shared_ptr<ArrivingWeights>& weights) {
  const auto task = std::make_shared<Task>();
  task->leases = std::move(leases);
  task->weights = weights;
  std::vector<int> sizes;
  for (const v1::Lease& lease : task->leases) {
    sizes.push_back(lease.assignments_size());
    task->outcomes.emplace_back(lease.assignments_size());
  }

  // A BSP round finds all ranks idle. Other leases come one by one, and go to whoever is free.
  const bool together = ranks_.size() > 1 && (sizes.size() > 1 || sizes.front() > 1) &&
                        task->leases.front().kind() == v1::Lease::TRAIN &&
                        workload_.job.training().consistency() == v1::Training::BSP;
  std::vector<int> loads;
  loads.reserve(ranks_.size());
  for (const Rank& rank : ranks_) loads.push_back(together ? 0 : rank.load.load());
  std::vector<int> order(ranks_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int rank) { return loads[rank]; });

  task->plan = PlanTeam(sizes, order, static_cast<int>(ranks_.size()));
  task->arrivals.resize(task->plan.meetings);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    std::vector<Instruction>& program = task->plan.programs[rank];
    if (together) program.insert(program.begin(), {Instruction::Kind::kBroadcast});
    ranks_[rank].load += static_cast<int>(
        std::ranges::count(program, Instruction::Kind::kCompute, &Instruction::kind));
    if (!program.empty()) ranks_[rank].tasks.Push(task);
  }
}

absl::Status Team::Meet(Task& task, int meeting, int parties) {
  std::unique_lock lock(mutex_);
  if (++task.arrivals[meeting] == parties) met_.notify_all();
  if (met_.wait(lock, stop_.get_token(), [&] { return task.arrivals[meeting] == parties; })) {
    return absl::OkStatus();
  }
  --task.arrivals[meeting];  // Or a latecomer would start the transfer alone.
  return absl::CancelledError("the worker is stopping");
}

}  // namespace accrual

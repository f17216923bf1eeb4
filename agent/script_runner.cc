#include "agent/script_runner.h"

#include <algorithm>

#include "common/base/host.h"
#include "common/base/status.h"
#include "common/tensor/graph.h"

namespace accrual {
namespace {

// A few threads use up the memory's bandwidth, and a small model is not worth waking one.
int HelpersFor(const v1::Graph& graph) {
  return static_cast<int>(std::clamp<int64_t>(graph.size() >> 21, 1, std::min(UsableCpus(), 8)));
}

}  // namespace

ScriptRunner::ScriptRunner(const std::vector<Script*>& scripts, const v1::Graph& graph,
                           Regions& regions, Callbacks callbacks)
    : callbacks_(std::move(callbacks)),
      graph_(graph),
      regions_(regions),
      trained_(TrainedRanges(graph)),
      gradients_(graph.size(), &regions) {
  for (Script* script : scripts) {
    Lane& lane = *lanes_.emplace_back(
        new Lane{*script, static_cast<int>(lanes_.size()), ThreadPool(HelpersFor(graph))});
    lane.thread = std::jthread([this, &lane](const std::stop_token& stop) {
      while (std::optional<Task> task = lane.tasks.Pop()) {
        if (!Run(lane, *std::exchange(task, std::nullopt), stop)) return;
      }
    });
  }
}

ScriptRunner::~ScriptRunner() {
  for (const auto& lane : lanes_) {
    lane->tasks.Close();
    lane->thread.request_stop();
  }
  for (const auto& lane : lanes_) {
    lane->thread.join();
    lane->script.SendLost();
  }
}

// While the leases stay the same, so does each slot's lane, whose script loads its rows ahead.
absl::Status ScriptRunner::Submit(std::vector<v1::Lease> leases,
                                  const std::shared_ptr<ArrivingWeights>& weights) {
  std::vector<std::pair<Lane*, Task>> tasks;
  for (v1::Lease& lease : leases) {
    const auto sum = std::make_shared<LeaseSum>(std::move(lease), trained_);
    for (int index = 0; index < sum->parts(); ++index) {
      const auto load = [](const auto& lane) { return lane->load.load(); };
      Lane* lane = std::ranges::min_element(lanes_, {}, load)->get();
      ++lane->load;
      tasks.emplace_back(lane, Task{sum, index, weights, {}});
    }
  }
  for (auto& [lane, task] : tasks) lane->tasks.Push(std::move(task));
  return absl::OkStatus();
}

// Returns false if the weights will never come.
bool ScriptRunner::Hand(Lane& lane, const Task& task, const HostBuffer& gradient) const {
  v1::ToScript message;
  message.set_task(lane.script.BeginTask());
  v1::ToScript::Work& work = *message.mutable_work();
  v1::Lease& lease = *work.mutable_lease() = task.sum->lease();
  if (const int parts = task.sum->parts(); parts > 1) {
    lease.mutable_assignments()->SwapElements(0, task.index);
    lease.mutable_assignments()->DeleteSubrange(1, parts - 1);
  }
  work.set_start(static_cast<float>(task.since_lease.seconds()));
  // The buckets of a sum would need each assignment's factor, which comes last.
  work.set_wants_buckets(gradient && callbacks_.on_bucket && task.sum->parts() == 1);
  if (gradient) *work.mutable_gradient() = lane.script.Share(gradient);
  if (task.weights && !task.weights->settled()) {
    lane.script.Send(message);  // So that it can load its rows meanwhile.
    message.clear_work();
  }
  if (task.weights) {
    const HostBuffer weights = task.weights->Await(ArrivingWeights::kAll);
    if (!weights) return false;
    *message.mutable_weights() = lane.script.Share(weights);
  }
  lane.script.Send(std::move(message));
  return true;
}

// Returns false once the session is over.
bool ScriptRunner::Run(Lane& lane, Task task, const std::stop_token& stop) {
  const v1::Lease& lease = task.sum->lease();
  HostBuffer gradient = lease.kind() == v1::Lease::TRAIN ? gradients_.Acquire() : HostBuffer();
  if (!Hand(lane, task, gradient)) return false;
  bool announced = false;
  std::optional<v1::ToAgent> message;
  TaskRows rows(graph_);
  while ((message = lane.script.Await(stop)) && !message->has_answer()) {
    if (message->has_bucket()) {
      announced = true;
      callbacks_.on_bucket(lease, gradient, message->bucket().begin(), message->bucket().end());
    } else if (const absl::Status status = Serve(lane, lease, *message, rows); !status.ok()) {
      return Fail(status);
    }
  }
  if (!message) return false;
  task.weights = nullptr;
  v1::ToAgent::Answer& answer = *message->mutable_answer();
  if (!answer.written_constants().empty()) {
    v1::ClientMessage written;
    *written.mutable_written_constants() = answer.written_constants();
    callbacks_.tell(std::move(written));
    return false;
  }
  for (v1::Timing& timing : *answer.mutable_trailer()->mutable_timings())
    timing.set_lane(lane.index);
  absl::StatusOr<RowSet> gradients =
      rows.Collect(answer.gradients(), lane.scratch, answer.trailer().factor());
  if (!gradients.ok()) return Fail(gradients.status());
  std::optional<LeaseResult> result =
      task.sum->Add(task.index, std::move(answer), {std::move(gradient), *std::move(gradients)},
                    announced, lane.helpers);
  --lane.load;
  if (result) callbacks_.on_result(*std::move(result));
  return true;
}

// Answers a `reserve` or a `read`.
absl::Status ScriptRunner::Serve(Lane& lane, const v1::Lease& lease, const v1::ToAgent& request,
                                 TaskRows& rows) const {
  v1::ToScript reply;
  if (request.reserve() > 0) {
    lane.scratch = {};
    lane.scratch = regions_.AllocateHost(request.reserve());
    *reply.mutable_scratch() = lane.script.Share(lane.scratch);
  } else {
    if (request.read().forget()) rows.Forget();
    RETURN_IF_ERROR(rows.Read(request.read().parts(), lane.scratch,
                              [&](RowSet& wanted) { return callbacks_.pull(lease, wanted); }));
    reply.set_rows_written(true);
  }
  lane.script.Send(std::move(reply));
  return absl::OkStatus();
}

// Returns false, as Run then does.
bool ScriptRunner::Fail(const absl::Status& status) const {
  if (!absl::IsCancelled(status)) callbacks_.on_result(status);
  return false;
}

}  // namespace accrual

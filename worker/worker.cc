#include "worker/worker.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "common/chunks.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "worker/lanes.h"
#include "worker/replica.h"
#include "worker/team.h"

namespace accrual {
namespace {

// Puts each version of the weights together, while lanes already wait for it.
class WeightReceiver {
 public:
  WeightReceiver(size_t size, Device& device)
      : pool_(size, [&device](size_t count) { return device.AllocateHost(count); }) {}

  const std::shared_future<Floats>& Expect(int64_t version) {
    if (version != version_) {
      Abandon();
      version_ = version;
      promise_ = {};
      future_ = promise_.get_future();  // First, so that the pool can reuse the old version.
      assembler_ = ChunkAssembler(pool_.Acquire());
    }
    return future_;
  }

  absl::Status Add(const v1::Chunk& chunk) {
    RETURN_IF_ERROR(assembler_.Add(chunk));
    if (assembler_.complete()) promise_.set_value(std::exchange(assembler_, {}).buffer());
    return absl::OkStatus();
  }

  void Abandon() {
    if (std::exchange(assembler_, {}).started()) promise_.set_value({});
  }

 private:
  FloatPool pool_;
  int64_t version_ = -1;
  ChunkAssembler assembler_;
  std::promise<Floats> promise_;
  std::shared_future<Floats> future_;
};

absl::Status CheckLease(const v1::Lease& lease, const Workload& workload) {
  const bool train = lease.kind() == v1::Lease::TRAIN;
  const JobData& data = workload.data;
  const int64_t rows = train ? data.train.rows() : (data.validation ? data.validation->rows() : 0);
  const int64_t batch = workload.job.training().batch_size();
  const auto valid = [&](const v1::Assignment& assignment) {
    const bool needs_factors = train && workload.job.has_local_optimizer();
    return !assignment.rows().empty() && std::ranges::max(assignment.rows()) < rows &&
           (!needs_factors || assignment.lr_factors_size() * batch >= assignment.rows_size());
  };
  if (lease.version() >= 0 && !lease.assignments().empty() &&
      std::ranges::all_of(lease.assignments(), valid)) {
    return absl::OkStatus();
  }
  return absl::InternalError("the server sent a lease that does not fit the job");
}

// Tells the user now, and not in the middle of a pass, if the device's memory cannot do.
absl::Status CheckMemory(const Workload& workload, const Hardware& hardware) {
  if (!hardware.cache.budget) return absl::OkStatus();
  Device& device = *hardware.devices.front();
  RETURN_IF_ERROR(device.BindThread());
  BufferCache cache(device, hardware.cache);
  return Replica(workload.job, workload.graph, workload.datasets(), device, cache).CheckFits();
}

class Worker {
 public:
  Worker(Connection& connection, const Hardware& hardware, const WorkerOptions& options)
      : connection_(connection), hardware_(hardware), options_(options) {}

  // OK once the stream has ended, for whatever reason.
  absl::Status Run() {
    v1::WorkerMessage hello;
    hello.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    hello.mutable_hello()->set_name(options_.name);
    connection_.Send(hello);
    v1::ServerMessage message;
    if (!connection_.Receive(message)) return absl::OkStatus();
    if (!message.has_welcome()) return absl::InternalError("the server did not send its job");

    const v1::Welcome& welcome = message.welcome();
    ASSIGN_OR_RETURN(JobData data, LoadJobData(welcome.job(), welcome.graph(), options_.data_root));
    const Workload workload{welcome.job(), welcome.graph(), std::move(data)};
    RETURN_IF_ERROR(CheckMemory(workload, hardware_));
    SendReady(workload);
    RETURN_IF_ERROR(Serve(workload));
    return failure_;
  }

 private:
  int LanesFor(const Workload& workload) const {
    return std::min(static_cast<int>(hardware_.devices.size()), workload.job.training().slots());
  }

  void SendReady(const Workload& workload) {
    v1::WorkerMessage message;
    v1::Ready& ready = *message.mutable_ready();
    ready.set_lanes(LanesFor(workload));
    std::set<std::string> kinds;
    for (const auto& device : hardware_.devices) kinds.insert(device->Describe());
    for (const std::string& kind : kinds)
      ready.add_platforms(absl::StrCat("accrual ", kRelease, ", ", kind));
    *ready.mutable_train() = workload.data.train.Describe();
    if (workload.data.validation)
      *ready.mutable_validation() = workload.data.validation->Describe();
    connection_.Send(message);
    spdlog::info("joined job {} with {} lane(s) on {}", Printable(workload.job.name()),
                 ready.lanes(), absl::StrJoin(kinds, "; "));
    if (hardware_.team && std::cmp_less(ready.lanes(), hardware_.devices.size())) {
      spdlog::warn("there are more GPUs than the job's {} slot(s), so some will idle",
                   ready.lanes());
    }
    if (hardware_.devices.front()->is_host() &&
        workload.job.training().precision() != v1::Training::FP32) {
      spdlog::warn("training.precision is for GPUs; the CPU computes in fp32");
    }
  }

  std::unique_ptr<Engine> MakeEngine(const Workload& workload) {
    Engine::Callback push = [this](absl::StatusOr<LeaseResult> result) { Push(std::move(result)); };
    if (hardware_.team) return std::make_unique<Team>(workload, hardware_, std::move(push));
    return std::make_unique<Lanes>(workload, hardware_, LanesFor(workload), std::move(push));
  }

  absl::Status Serve(const Workload& workload) {
    WeightReceiver weights(workload.graph.size(), *hardware_.devices.front());
    const std::unique_ptr<Engine> engine = MakeEngine(workload);
    const absl::Cleanup wake_engine = [&] { weights.Abandon(); };
    for (v1::ServerMessage message; connection_.Receive(message); message.Clear()) {
      absl::Status status;
      for (const v1::Lease& lease : message.leases()) status.Update(CheckLease(lease, workload));
      if (status.ok() && !message.leases().empty()) {
        const std::shared_future<Floats>& future = weights.Expect(message.leases(0).version());
        engine->Submit({std::make_move_iterator(message.mutable_leases()->begin()),
                        std::make_move_iterator(message.mutable_leases()->end())},
                       future);
      }
      if (status.ok() && message.has_weights()) status = weights.Add(message.weights());
      if (!status.ok()) {
        connection_.Cancel();  // A lane may be blocked in a push.
        return status;
      }
    }
    return absl::OkStatus();
  }

  // The trailer rides with the last chunk, so a small model costs one message.
  void Push(absl::StatusOr<LeaseResult> result) {
    const std::lock_guard lock(send_mutex_);
    if (!result.ok()) {
      if (failure_.ok() && options_.on_failure) options_.on_failure(result.status());
      failure_.Update(result.status());
      connection_.Cancel();
      return;
    }
    const Floats& contribution = result->contribution;
    size_t offset = 0;
    do {
      v1::WorkerMessage message;
      if (contribution) offset = CutChunk(contribution, offset, *message.mutable_contribution());
      if (offset == contribution.size()) *message.mutable_trailer() = result->trailer;
      if (!connection_.Send(message)) return;
    } while (offset < contribution.size());
  }

  Connection& connection_;
  const Hardware& hardware_;
  const WorkerOptions& options_;
  std::mutex send_mutex_;
  absl::Status failure_;  // Guarded by send_mutex_ while there are lanes.
};

}  // namespace

absl::Status RunWorker(Connection& connection, const Hardware& hardware,
                       const WorkerOptions& options) {
  if (const absl::Status status = Worker(connection, hardware, options).Run(); !status.ok()) {
    connection.Cancel();
    return status;
  }
  absl::Status end = connection.Finish();
  if (end.ok()) return end;
  if (absl::IsAborted(end)) return Annotate(end, "the server stopped the job");
  if (absl::IsInvalidArgument(end) || absl::IsFailedPrecondition(end)) {
    return Annotate(end, "the server refused this worker");
  }
  return absl::UnavailableError(absl::StrCat("lost the server: ", end.message()));
}

}  // namespace accrual

#include "worker/worker.h"

#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include <set>

#include "common/base/status.h"
#include "common/base/version.h"
#include "common/job/columns.h"
#include "model/job_graph.h"
#include "worker/replica.h"

namespace accrual {
namespace {

// Tells the user now, and not in the middle of a pass, if the device's memory cannot do.
absl::Status CheckMemory(const Workload& workload, const Hardware& hardware) {
  if (!hardware.cache.budget) return absl::OkStatus();
  Device& device = *hardware.devices.front();
  RETURN_IF_ERROR(device.BindThread());
  BufferCache cache(device, hardware.cache);
  return Replica(workload.job, workload.graph, workload.datasets(), device, cache).CheckFits();
}

v1::Ready MakeReady(const Workload& workload, const Hardware& hardware) {
  v1::Ready ready;
  ready.set_lanes(LanesFor(workload, hardware));
  std::set<std::string> kinds;
  for (const auto& device : hardware.devices) kinds.insert(device->Describe());
  for (const std::string& kind : kinds) {
    ready.add_platforms(absl::StrCat("accrual ", kRelease, ", ", kind));
  }
  *ready.mutable_train() = workload.data.train.Describe();
  if (workload.data.validation) *ready.mutable_validation() = workload.data.validation->Describe();
  *ready.mutable_preprocessing() = workload.data.preprocessing;
  if (hardware.team && std::cmp_less(ready.lanes(), hardware.devices.size())) {
    spdlog::warn("there are more GPUs than the job's {} slot(s), so some will idle", ready.lanes());
  }
  if (hardware.devices.front()->is_host() &&
      workload.job.training().precision() != v1::Training::FP32) {
    spdlog::warn("training.precision is for GPUs; the CPU computes in fp32");
  }
  return ready;
}

}  // namespace

bool Worker::Suits(const v1::Welcome& welcome) const {
  using google::protobuf::util::MessageDifferencer;
  const v1::Preprocessing& own = ready_.preprocessing();
  return workload_ && MessageDifferencer::Equals(workload_->job, welcome.job()) &&
         (FollowsColumns(welcome.job()) ||
          MessageDifferencer::Equals(workload_->graph, welcome.graph())) &&
         own.version() == welcome.preprocessing_version() &&
         (welcome.has_trained_with() ? SameEncodings(own, welcome.trained_with())
                                     : !was_told_encodings_);
}

absl::StatusOr<v1::Ready> Worker::Prepare(const v1::Welcome& welcome) {
  if (Suits(welcome)) return ready_;
  std::exchange(files_, InputFiles::Patient()).remote().GiveUp();
  workload_.reset();
  const v1::Job& job = welcome.job();
  const auto make_graph = [&](const v1::Preprocessing& columns) {
    return BuildGraph({job, KeyLocations("the job"), {}}, columns);
  };
  ASSIGN_OR_RETURN(JobData data, LoadJobData(job, welcome.graph(), data_root_,
                                             {.version = welcome.preprocessing_version(),
                                              .trained_with = welcome.trained_with(),
                                              .make_graph = make_graph,
                                              .files = files_}));
  was_told_encodings_ = welcome.has_trained_with();
  v1::Graph graph = FollowsColumns(job) ? data.made_graph : welcome.graph();
  workload_ = std::make_unique<Workload>(job, std::move(graph), std::move(data));
  RETURN_IF_ERROR(CheckMemory(*workload_, hardware_));
  return ready_ = MakeReady(*workload_, hardware_);
}

std::unique_ptr<LeaseRunner> Worker::Start(LeaseRunner::Callbacks callbacks) {
  if (callbacks.watch != nullptr)
    callbacks.watch->SpareWhile([files = files_] { return files.remote().busy(); });
  return std::make_unique<Executor>(*workload_, hardware_, std::move(callbacks));
}

}  // namespace accrual

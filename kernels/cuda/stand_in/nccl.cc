// The stand-in's NCCL, for the threads of one process. As in the real one's non-blocking mode, a
// call only says that it is in progress; its work reaches the stream at the second poll.
#include <nccl.h>

#include <algorithm>
#include <set>
#include <utility>

#include "kernels/cuda/stand_in/machine.h"

namespace accrual::stand_in {
namespace {

using Lock = Machine::Lock;

struct World {
  std::set<int> gpus;
  std::map<std::pair<int, int>, std::deque<std::vector<float>>>
      in_flight;  // By sender and receiver.
};

struct Communicator {
  std::shared_ptr<World> world;
  int rank = 0;
  int size = 0;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  int polls_left = 2;
  std::function<void()> enqueue = nullptr;
};

using Shared = std::shared_ptr<Communicator>;

thread_local std::shared_ptr<World> group;

Work SendWork(const Shared& self, int gpu, int peer, const void* values, size_t count) {
  return [=] {
    if (!self->aborted)
      self->world->in_flight[{self->rank, peer}].push_back(LoadFloats(gpu, values, count, false));
    return true;
  };
}

Work ReceiveWork(const Shared& self, int gpu, int peer, void* values, size_t count) {
  return [=] {
    if (self->aborted) return true;
    auto& messages = self->world->in_flight[{peer, self->rank}];
    if (messages.empty()) return false;
    if (messages.front().size() != count) Machine::Fail("NCCL: the two sides' counts differ");
    StoreFloats(gpu, messages.front(), values, false);
    messages.pop_front();
    return true;
  };
}

ncclResult_t Start(ncclComm_t handle, ncclDataType_t type, cudaStream_t stream,
                   const std::string& name,
                   const std::function<std::vector<Work>(const Shared&, int gpu)>& make) {
  const Lock machine;
  machine->RequireHandle(handle);
  const Shared& self = *reinterpret_cast<Shared*>(handle);
  if (self->polls_left > 0) Machine::Fail("NCCL: a call while the previous one is in progress");
  if (type != ncclFloat32) return ncclInvalidArgument;
  machine->Count(name);
  self->polls_left = 2;
  // The faults strike at the third send.
  if (name == "nccl_sends" && machine->CountOf(name) == 3) {
    if (Machine::HasFault("nccl_error")) self->error = ncclSystemError;
    if (Machine::HasFault("nccl_error") || Machine::HasFault("nccl_hang")) return ncclInProgress;
  }
  self->enqueue = [stream, works = make(self, machine->CurrentGpu())] {
    for (const Work& work : works) LockedMachine().Enqueue(stream, work);
  };
  return ncclInProgress;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group = std::make_shared<World>();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  group = nullptr;
  return ncclInProgress;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId, int rank,
                                    ncclConfig_t* config) {
  if (group == nullptr) Machine::Fail("NCCL: one thread starts several ranks outside a group");
  if (config == nullptr || config->blocking != 0)
    Machine::Fail("NCCL: a blocking communicator cannot be aborted safely");
  const Lock machine;
  if (!group->gpus.insert(machine->CurrentGpu()).second) return ncclInvalidUsage;
  *handle =
      reinterpret_cast<ncclComm_t>(new Shared(std::make_shared<Communicator>(group, rank, size)));
  machine->Track(*handle, "communicator");
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Lock machine;
  Communicator& self = **reinterpret_cast<Shared*>(handle);
  self.polls_left = std::max(self.polls_left - 1, 0);
  if (self.polls_left == 0 && self.enqueue) std::exchange(self.enqueue, nullptr)();
  *state = self.polls_left > 0 ? ncclInProgress : self.error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Lock machine;
  machine->Untrack(handle);
  const std::unique_ptr<Shared> self(reinterpret_cast<Shared*>(handle));
  (*self)->aborted = true;
  (*self)->enqueue = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* values, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return Start(handle, type, stream, "nccl_sends", [=](const Shared& self, int gpu) {
    return std::vector{SendWork(self, gpu, peer, values, count)};
  });
}

ncclResult_t ncclRecv(void* values, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return Start(handle, type, stream, "nccl_receives", [=](const Shared& self, int gpu) {
    return std::vector{ReceiveWork(self, gpu, peer, values, count)};
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return Start(handle, type, stream, "nccl_broadcasts", [=](const Shared& self, int gpu) {
    std::vector<Work> works;
    for (int peer = 0; self->rank == root && peer < self->size; ++peer)
      works.push_back(SendWork(self, gpu, peer, from, count));
    works.push_back(ReceiveWork(self, gpu, root, to, count));
    return works;
  });
}

}  // extern "C"

}  // namespace accrual::stand_in

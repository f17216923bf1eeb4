#include "kernels/cuda/nccl_collective.h"

#include <atomic>
#include <thread>

namespace accrual::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// The communicators do not block, and are polled under our own deadline: waiting for a stream
// would hang for ever on a kernel whose peer has failed.
class NcclCollective : public Collective {
 public:
  NcclCollective(std::vector<const Context*> ranks, TransferGate& gate, CollectiveOptions options)
      : ranks_(std::move(ranks)),
        gate_(gate),
        options_(std::move(options)),
        communicators_(ranks_.size()) {}

  // Aborting frees all that ncclCommDestroy does, without waiting for a peer.
  ~NcclCollective() override {
    for (int rank = 0; rank < size(); ++rank) Abort(rank);
  }

  absl::Status Initialize() {
    ncclUniqueId id;
    RETURN_IF_CUDA_ERROR(ncclGetUniqueId(&id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    // One thread starts every rank, so the calls must form a group, which must be ended in any
    // case.
    RETURN_IF_CUDA_ERROR(ncclGroupStart());
    absl::Status status;
    for (int rank = 0; rank < size() && status.ok(); ++rank) {
      status = CUDA_STATUS(cudaSetDevice(ranks_[rank]->index()));
      if (!status.ok()) break;
      status = Started(ncclCommInitRankConfig(&communicators_[rank], size(), id, rank, &config),
                       "ncclCommInitRankConfig");
    }
    status.Update(Started(ncclGroupEnd(), "ncclGroupEnd"));
    for (int rank = 0; rank < size() && status.ok(); ++rank) status = Await(rank, "starting NCCL");
    return Report(status);
  }

  absl::Status Broadcast(int rank, float* values, size_t count) override {
    return Run(rank, "ncclBroadcast", [&](auto... on) {
      return ncclBroadcast(values, values, count, ncclFloat32, 0, on...);
    });
  }
  absl::Status Send(int rank, int peer, const float* values, size_t count) override {
    return Run(rank, "ncclSend",
               [&](auto... on) { return ncclSend(values, count, ncclFloat32, peer, on...); });
  }
  absl::Status Receive(int rank, int peer, float* values, size_t count) override {
    return Run(rank, "ncclRecv",
               [&](auto... on) { return ncclRecv(values, count, ncclFloat32, peer, on...); });
  }

 private:
  int size() const { return static_cast<int>(ranks_.size()); }

  static absl::Status Started(ncclResult_t result, std::string_view name) {
    return result == ncclInProgress ? absl::OkStatus() : ToStatus(result, name);
  }

  template <typename Call>
  absl::Status Run(int rank, std::string_view name, Call call) {
    const auto transfer = gate_.Transfer();
    absl::Status status =
        failed_ ? PeerFailed() : Started(call(communicators_[rank], ranks_[rank]->compute()), name);
    if (status.ok()) status = Await(rank, name);
    if (status.ok()) return status;
    status = Report(Annotate(status, absl::StrCat("GPU ", ranks_[rank]->index())));
    Abort(rank);  // Now, since it is what ends a kernel that waits for its peer.
    return status;
  }

  absl::Status Report(const absl::Status& status) {
    if (!status.ok() && !failed_.exchange(true) && options_.on_failure) options_.on_failure(status);
    return status;
  }

  // Cancelled, so that the worker reports the failure that came first.
  static absl::Status PeerFailed() { return absl::CancelledError("NCCL failed on another GPU"); }

  absl::Status Await(int rank, std::string_view name) const {
    const Clock::time_point start = Clock::now();
    while (!failed_) {
      ncclResult_t state = ncclSuccess;
      RETURN_IF_CUDA_ERROR(ncclCommGetAsyncError(communicators_[rank], &state));
      RETURN_IF_ERROR(Started(state, name));
      // While a call is in progress, its kernel may not be on the stream yet.
      if (state == ncclSuccess) {
        RETURN_IF_CUDA_ERROR(cudaSetDevice(ranks_[rank]->index()));
        const cudaError_t done = cudaStreamQuery(ranks_[rank]->compute());
        if (done != cudaErrorNotReady) return ToStatus(done, name);
      }
      const auto waited = Clock::now() - start;
      if (waited > options_.deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat(name, " did not finish within ", options_.deadline.count(),
                         " s; NCCL_DEBUG=INFO may say why, and --nccl-timeout allows longer"));
      }
      // A transfer is over within a millisecond or two, and anything longer need not cost a core.
      if (waited < std::chrono::milliseconds(2)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
    return PeerFailed();
  }

  void Abort(int rank) {
    if (ncclComm_t communicator = std::exchange(communicators_[rank], nullptr)) {
      WarnIfFailed(CUDA_STATUS(cudaSetDevice(ranks_[rank]->index())));
      WarnIfFailed(Started(ncclCommAbort(communicator), "ncclCommAbort"));
    }
  }

  const std::vector<const Context*> ranks_;
  TransferGate& gate_;
  const CollectiveOptions options_;
  std::vector<ncclComm_t> communicators_;  // Each is used by its rank's thread alone.
  std::atomic<bool> failed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collective>> ConnectWithNccl(std::vector<const Context*> ranks,
                                                            TransferGate& gate,
                                                            const CollectiveOptions& options) {
  auto collective = std::make_unique<NcclCollective>(std::move(ranks), gate, options);
  RETURN_IF_ERROR(collective->Initialize());
  return collective;
}

}  // namespace accrual::cuda

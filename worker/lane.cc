#include "worker/lane.h"

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/device_memory.h"
#include "kernels/cpu/vector_math.h"
#include "worker/replica.h"

namespace accrual {
namespace {

using Kind = Instruction::Kind;
using Outcome = LeaseSum::Outcome;

void Append(const Outcome& outcome, LeaseResult& result) {
  v1::Trailer& trailer = result.trailer;
  trailer.add_weights(outcome.weight);
  trailer.set_loss(trailer.loss() + outcome.totals.loss.loss);
  trailer.set_correct(trailer.correct() + outcome.totals.loss.correct);
  if (outcome.totals.non_finite != 0) trailer.set_non_finite(true);
  *trailer.add_timings() = outcome.timing;
  v1::DeviceMemory memory;
  memory.set_peak_bytes(outcome.memory.peak_bytes);
  memory.set_evictions(outcome.memory.evictions);
  memory.set_bytes_uploaded(outcome.memory.bytes_uploaded);
  memory.set_bytes_downloaded(outcome.memory.bytes_downloaded);
  AddDeviceMemory(memory, *trailer.mutable_device_memory());
  result.outputs.append(reinterpret_cast<const char*>(outcome.ranked.data()),
                        outcome.ranked.size() * sizeof(Ranked));
}

// One lane's side of the work. It lives on that lane's thread.
class Lane {
 public:
  Lane(const LaneContext& context, int index)
      : context_(context),
        workload_(context.workload),
        index_(index),
        size_(workload_.graph.size()),
        device_(*context.hardware.devices[index]),
        host_buffers_(size_, &device_),
        cache_(device_, context.hardware.cache),
        replica_(
            workload_.job, workload_.graph, workload_.datasets(), device_, cache_, context.stop,
            [watch = context.callbacks.watch] {
              if (watch != nullptr) watch->Progress();
            },
            [this](RowSet& rows) { return PullRows(rows); }),
        weights_(cache_, size_) {}

  // After a failure, host memory must not be freed under a copy.
  ~Lane() { device_.FinishDownloads().IgnoreError(); }

  absl::Status Serve(LaneQueue& queue) {
    while (std::optional<LaneTask> next = queue.tasks.Pop()) {
      task_ = *std::move(next);
      ASSIGN_OR_RETURN(Outcome outcome, Run());
      --queue.load;
      // First, which frees these weights' memory for the ones that answer the push.
      task_.weights.reset();
      const auto& [batch, weights, stage] = task_;
      if (stage.assignment >= 0)
        batch->sums[stage.lease].Computed(stage.assignment, std::move(outcome));
      for (const Instruction& step : stage.then) {
        if (step.kind == Kind::kOutput) batch->sums[step.lease].CountDown(step.count);
      }
    }
    return absl::OkStatus();
  }

 private:
  // A buffer of the model's size, and the host memory that it borrows or is copied to.
  struct Tensor {
    Tensor(BufferCache& cache, size_t size)
        : buffer(cache, size * sizeof(float)), totals(cache, sizeof(PassTotals)) {}

    absl::Status Release() {
      RETURN_IF_ERROR(buffer.Release());
      host = {};
      return absl::OkStatus();
    }

    HostBuffer host;
    Buffer buffer;
    Buffer totals;  // Says whether a sum is finite.
  };

  Tensor& At(size_t index) {
    while (tensors_.size() <= index) tensors_.emplace_back(cache_, size_);
    return tensors_[index];
  }

  absl::StatusOr<Outcome> Run() {
    const Stage& stage = task_.stage;
    const v1::Lease& lease = task_.batch->sums[stage.lease].lease();
    const StallWatch::Working working(context_.callbacks.watch, lease, task_.weights.get());
    const double start = task_.batch->since_leases.seconds();
    pull_seconds_ = row_seconds_ = 0;
    // The weights stay on the device for as long as the version does.
    if (std::exchange(version_, lease.version()) != lease.version() || stage.broadcast)
      weights_end_ = 0;
    Outcome outcome;
    if (stage.assignment < 0) {
      RETURN_IF_ERROR(AwaitWeights(size_));
      return outcome;
    }
    const v1::Assignment& assignment = lease.assignments(stage.assignment);
    const bool train = lease.kind() == v1::Lease::TRAIN;
    const JobData& data = workload_.data;
    RETURN_IF_ERROR(replica_.Prepare(!train && data.validation ? *data.validation : data.train,
                                     SelectionOf(assignment)));
    RETURN_IF_ERROR(AwaitWeights(train ? CutAbove(0) : size_));
    ASSIGN_OR_RETURN(outcome.totals, train ? Train(assignment)
                                           : replica_.Validate(weights_.buffer, &outcome.ranked));
    if (train) {
      ASSIGN_OR_RETURN(outcome.rows, replica_.RowGradients());
    }
    if (cache_.single_copy()) {
      RETURN_IF_ERROR(weights_.Release());
      weights_end_ = 0;
    }
    outcome.memory = cache_.TakeStats();
    outcome.weight = replica_.weight();
    const double waited = replica_.data_seconds() + pull_seconds_;
    outcome.timing.set_lane(index_);
    outcome.timing.set_start(static_cast<float>(start));
    outcome.timing.set_data(static_cast<float>(replica_.data_seconds() - row_seconds_));
    outcome.timing.set_pull(static_cast<float>(pull_seconds_ + row_seconds_));
    outcome.timing.set_compute(
        static_cast<float>(task_.batch->since_leases.seconds() - start - waited));
    return outcome;
  }

  absl::StatusOr<PassTotals> Train(const v1::Assignment& assignment) {
    const Stage& stage = task_.stage;
    Tensor& leaf = At(stage.buffer);
    if (cache_.single_copy()) {
      leaf.host = host_buffers_.Acquire();
      RETURN_IF_ERROR(leaf.buffer.Lend(leaf.host.data()));
    }
    Network::Overlap overlap{context_.cuts};
    if (weights_end_ < size_)
      overlap.await_weights = [this](size_t end) { return AwaitWeights(end); };
    // A sum that stays on the device gains nothing from buckets.
    const auto leaves = [](const Instruction& step) { return step.kind != Kind::kAdd; };
    if (!context_.cuts.empty() && std::ranges::any_of(stage.then, leaves)) {
      overlap.on_gradient = [this](size_t begin) { return TakeGradient(begin); };
      std::set<int> listed = {stage.buffer};
      for (const Instruction& step : stage.then) {
        if (step.kind == Kind::kOutput && step.count > 1)
          overlap.uses.push_back(At(step.buffer).totals.Write());
        for (const int index : {step.buffer, step.kind == Kind::kAdd ? step.other : step.buffer}) {
          Buffer& buffer = At(index).buffer;
          if (!listed.insert(index).second) continue;
          overlap.uses.push_back(step.kind == Kind::kReceive ? buffer.Write() : buffer.Read());
        }
      }
    }
    gradient_begin_ = size_;
    ASSIGN_OR_RETURN(const PassTotals totals,
                     replica_.Train(assignment, weights_.buffer, leaf.buffer, overlap));
    RETURN_IF_ERROR(TakeGradient(0));
    return totals;
  }

  absl::Status PullRows(RowSet& rows) {
    const v1::Lease& lease = task_.batch->sums[task_.stage.lease].lease();
    return Timed(row_seconds_, [&] { return context_.callbacks.pull(lease, rows); });
  }

  size_t CutAbove(size_t offset) const {
    const auto cut = std::ranges::upper_bound(context_.cuts, offset);
    return cut == context_.cuts.end() ? size_ : *cut;
  }
  size_t CutBelow(size_t offset) const {
    const auto cut = std::ranges::lower_bound(context_.cuts, offset);
    return cut == context_.cuts.begin() ? 0 : *std::prev(cut);
  }

  // Brings the buckets up to `end` to the device, each as it comes.
  absl::Status AwaitWeights(size_t end) {
    Buffer& weights = weights_.buffer;
    const bool from_host = !task_.stage.broadcast || index_ == 0;
    while (weights_end_ < end) {
      const size_t begin = std::exchange(weights_end_, CutAbove(weights_end_));
      // Every lane of a team waits here, so that this counts as its pull.
      const HostBuffer arrived =
          Timed(pull_seconds_, [&] { return task_.weights->Await(weights_end_); });
      if (!arrived) return absl::CancelledError("the weights never came");
      if (begin == 0) RETURN_IF_ERROR(weights_.Release());
      if (from_host) {
        weights_.host = arrived;
        const size_t bytes = weights_end_ * sizeof(float);
        RETURN_IF_ERROR(begin == 0 ? weights.Borrow(arrived.data(), bytes) : weights.Extend(bytes));
      }
      if (!task_.stage.broadcast) continue;
      const Use fill = begin == 0 ? weights.Write() : weights.Update();
      ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({from_host ? weights.Read() : fill}));
      RETURN_IF_ERROR(task_.batch->Meet(
          0, begin, static_cast<int>(context_.hardware.devices.size()), context_.stop));
      RETURN_IF_ERROR(collective().Broadcast(index_, weights.data() + begin, weights_end_ - begin));
    }
    return absl::OkStatus();
  }

  // Runs the stage's instructions on each bucket from `begin` on, last first.
  absl::Status TakeGradient(size_t begin) {
    RETURN_IF_ERROR(AwaitWeights(size_));  // In a team, no transfer may come before a broadcast.
    if (gradient_begin_ <= begin) return absl::OkStatus();
    // A GPU has the kernels of these buckets to run by now, so it does not idle during the wait.
    RETURN_IF_ERROR(FinishOutputs());
    while (gradient_begin_ > begin) {
      const FlatRange bucket = {CutBelow(gradient_begin_), gradient_begin_};
      gradient_begin_ = bucket.begin;
      for (const Instruction& step : task_.stage.then) RETURN_IF_ERROR(Execute(step, bucket));
      if (device_.is_host() || bucket.begin == 0) RETURN_IF_ERROR(FinishOutputs());
    }
    return absl::OkStatus();
  }

  absl::Status Execute(const Instruction& step, FlatRange bucket) {
    Tensor& tensor = At(step.buffer);
    if (step.kind == Kind::kOutput) return StartOutput(step, tensor, bucket);
    Tensor& source = step.kind == Kind::kAdd ? At(step.other) : tensor;
    RETURN_IF_ERROR(step.kind == Kind::kAdd ? Add(tensor.buffer, source.buffer, bucket)
                                            : Transfer(step, tensor.buffer, bucket));
    return bucket.begin == 0 && step.kind != Kind::kReceive ? source.Release() : absl::OkStatus();
  }

  absl::Status StartOutput(const Instruction& step, Tensor& tensor, FlatRange bucket) {
    if (step.count > 1) RETURN_IF_ERROR(CheckFinite(tensor, bucket));
    if (!tensor.host) tensor.host = host_buffers_.Acquire();
    outputs_.emplace_back(step, bucket);
    return tensor.buffer.StartCopy(tensor.host.data(), bucket.begin * sizeof(float),
                                   bucket.end * sizeof(float));
  }

  // A sum of finite terms can overflow, and a server does not check a loan.
  absl::Status CheckFinite(Tensor& sum, FlatRange bucket) {
    const bool first = bucket.end == size_;
    ASSIGN_OR_RETURN(
        const Pins pins,
        cache_.Pin({sum.buffer.Update(), first ? sum.totals.Write() : sum.totals.Update()}));
    if (first)
      RETURN_IF_ERROR(device_.Fill(0, sum.totals.data(), sizeof(PassTotals) / sizeof(float)));
    float* values = sum.buffer.data() + bucket.begin;
    RETURN_IF_ERROR(
        device_.Scale(1, values, values, bucket.end - bucket.begin, sum.totals.data<PassTotals>()));
    return bucket.begin == 0 ? sum.totals.StartReadOnHost() : absl::OkStatus();
  }

  absl::Status Add(Buffer& sum, Buffer& term, FlatRange bucket) {
    ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({sum.Update(), term.Read()}));
    float* values = sum.data() + bucket.begin;
    return device_.Add(values, 1, term.data() + bucket.begin, values, bucket.end - bucket.begin);
  }

  absl::Status Transfer(const Instruction& step, Buffer& buffer, FlatRange bucket) {
    const bool send = step.kind == Kind::kSend;
    ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({send ? buffer.Read() : buffer.Write()}));
    // A whole pass may still be queued, with its totals' download last. The transfer's deadline
    // must not cover that.
    if (bucket.end == size_) RETURN_IF_ERROR(device_.FinishDownloads());
    RETURN_IF_ERROR(task_.batch->Meet(step.meeting, bucket.begin, 2, context_.stop));
    float* values = buffer.data() + bucket.begin;
    const size_t count = bucket.end - bucket.begin;
    return send ? collective().Send(index_, step.other, values, count)
                : collective().Receive(index_, step.other, values, count);
  }

  absl::Status FinishOutputs() {
    if (outputs_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(device_.FinishDownloads());
    for (const auto& [step, bucket] : std::exchange(outputs_, {})) {
      Tensor& tensor = At(step.buffer);
      LeaseSum& sum = task_.batch->sums[step.lease];
      sum.Add(step, tensor.host, bucket);
      if (bucket.begin > 0) continue;
      if (step.count > 1) {
        ASSIGN_OR_RETURN(const void* totals, tensor.totals.ReadOnHost());
        if (static_cast<const PassTotals*>(totals)->non_finite != 0) sum.MarkNonFinite();
      }
      RETURN_IF_ERROR(tensor.Release());
    }
    return absl::OkStatus();
  }

  Collective& collective() const { return *context_.hardware.collective; }

  const LaneContext& context_;
  const Workload& workload_;
  const int index_;
  const size_t size_;
  Device& device_;
  BufferPool host_buffers_;
  BufferCache cache_;
  Replica replica_;
  Tensor weights_;
  int64_t version_ = -1;
  size_t weights_end_ = 0;  // Of those on the device.
  std::deque<Tensor> tensors_;

  LaneTask task_;
  double pull_seconds_ = 0;
  double row_seconds_ = 0;     // The replica counts them as time for its data.
  size_t gradient_begin_ = 0;  // Of the buckets that have been taken.
  std::vector<std::pair<Instruction, FlatRange>> outputs_;  // On their way to the host.
};

}  // namespace

LeaseSum::LeaseSum(v1::Lease lease, const LeaseRunner::Callbacks& callbacks)
    : lease_(std::move(lease)), callbacks_(callbacks), outcomes_(lease_.assignments_size()) {
  result_.trailer.set_lease(lease_.id());
}

// The lease is a node of the server's tree, so a tree over its own slots has the same shape. Every
// bucket's sum ends in the first assignment's buffer.
void LeaseSum::Add(const Instruction& output, const HostBuffer& values, FlatRange bucket) {
  const std::lock_guard lock(mutex_);
  SumTree<HostBuffer>& tree = trees_.try_emplace(bucket.begin, outcomes_.size()).first->second;
  tree.Add(output.other, output.count, values,
           [&](const HostBuffer& left, const HostBuffer& right) {
             float* sum = left.data() + bucket.begin;
             if (!AddFloats(sum, 1, right.data() + bucket.begin, sum, bucket.end - bucket.begin)) {
               result_.trailer.set_non_finite(true);
             }
           });
  if (!tree.complete()) return;
  result_.contribution = tree.TakeSum();
  // The first bucket goes with the trailer.
  if (bucket.begin > 0 && callbacks_.on_gradient) {
    callbacks_.on_gradient(lease_, result_.contribution, bucket.begin);
  }
}

void LeaseSum::MarkNonFinite() {
  const std::lock_guard lock(mutex_);
  result_.trailer.set_non_finite(true);
}

void LeaseSum::Computed(int assignment, Outcome outcome) {
  outcomes_[assignment] = std::move(outcome);
  CountDown(1);
}

void LeaseSum::CountDown(int assignments) {
  if (reports_left_.fetch_sub(assignments) > assignments) return;
  SumTree<RowSet> rows(lease_.assignments_size());
  for (int i = 0; i < lease_.assignments_size(); ++i) {
    Append(outcomes_[i], result_);
    rows.Add(i, 1, std::move(outcomes_[i].rows), AddRows);
  }
  result_.rows = rows.TakeSum();
  callbacks_.on_result(std::move(result_));
}

absl::Status LeaseBatch::Meet(int meeting, size_t bucket, int parties,
                              const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  int& arrived = arrivals_[{meeting, bucket}];
  if (++arrived == parties) met_.notify_all();
  if (met_.wait(lock, stop, [&] { return arrived == parties; })) return absl::OkStatus();
  --arrived;  // Or a latecomer would start the transfer alone.
  return absl::CancelledError("the worker is stopping");
}

void RunLane(const LaneContext& context, int index, LaneQueue& queue) {
  // The lane outlives the report, since its clean-up waits for a device that may be stuck.
  std::optional<Lane> lane;
  absl::Status status = context.hardware.devices[index]->BindThread();
  try {
    if (status.ok()) status = lane.emplace(context, index).Serve(queue);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory; lower training.batch_size");
  }
  if (!status.ok() && !absl::IsCancelled(status)) context.callbacks.on_result(status);
}

}  // namespace accrual

#include "worker/replica.h"

#include <absl/cleanup/cleanup.h>

#include <cmath>
#include <cstring>

#include "common/shape.h"
#include "common/status.h"

namespace accrual {

Replica::Replica(const v1::Job& job, const v1::Graph& graph, const Dataset& like, int64_t max_batch,
                 Device& device, BufferCache& cache, std::stop_token stop)
    : job_(job),
      push_delta_(job.training().push() == v1::Training::DELTA),
      size_(graph.size()),
      output_count_(ElementCount(graph.nodes().rbegin()->output_shape())),
      segments_(MakeSegments(job.local_optimizer(), graph)),
      device_(device),
      cache_(cache),
      stop_(std::move(stop)),
      feeder_(like, max_batch, device, cache),
      network_(graph, job.loss(), max_batch, device, cache),
      arguments_(cache, sizeof(StepArguments)),
      totals_(cache, sizeof(PassTotals)),
      gradient_(cache, size_ * sizeof(float)),
      local_weights_(cache, size_ * sizeof(float)) {
  for (const StateKind kind : {kFirstMoment, kSecondMoment, kMeanGradient}) {
    state_.emplace_back(cache,
                        InitialState(job.local_optimizer(), kind) ? size_ * sizeof(float) : 0);
  }
}

absl::StatusOr<PassTotals> Replica::Train(const v1::Assignment& assignment, Buffer& weights,
                                          Buffer& leaf) {
  const absl::Cleanup stop_feeder = [&] { feeder_.Stop(); };
  RETURN_IF_ERROR(ResetForTraining());
  for (int minibatch = 0; feeder_.has_next(); ++minibatch) {
    const bool first = minibatch == 0;
    ASSIGN_OR_RETURN(Network::Step step, NextStep(first ? weights : local_weights_));
    const bool steps = push_delta_ || feeder_.has_next();
    step.arguments = &arguments_;
    // The leaf is the accumulator, and a pass of one minibatch needs no other buffer.
    step.gradient = first && !steps ? &leaf : &gradient_;
    RETURN_IF_ERROR(SetArguments(assignment, minibatch));

    RETURN_IF_ERROR(network_.Forward(step));
    RETURN_IF_ERROR(network_.Loss(step));
    RETURN_IF_ERROR(network_.Backward(step));
    if (!push_delta_ && step.gradient != &leaf) RETURN_IF_ERROR(Accumulate(first, leaf));
    if (steps) RETURN_IF_ERROR(StepLocally(*step.weights));
    gradient_.Discard();
  }
  if (push_delta_) RETURN_IF_ERROR(WriteDelta(weights, leaf));
  local_weights_.Discard();
  for (Buffer& state : state_) state.Discard();
  RETURN_IF_ERROR(TakeShare(assignment.share(), leaf));
  return ReadTotals();
}

absl::StatusOr<PassTotals> Replica::Validate(Buffer& weights) {
  const absl::Cleanup stop_feeder = [&] { feeder_.Stop(); };
  RETURN_IF_ERROR(Fill(totals_, 0));
  while (feeder_.has_next()) {
    ASSIGN_OR_RETURN(const Network::Step step, NextStep(weights));
    RETURN_IF_ERROR(network_.Forward(step));
    RETURN_IF_ERROR(network_.Loss(step));
  }
  return ReadTotals();
}

absl::Status Replica::Predict(Buffer& weights,
                              const std::function<void(std::span<const float>)>& consume) {
  const absl::Cleanup stop_feeder = [&] { feeder_.Stop(); };
  while (feeder_.has_next()) {
    ASSIGN_OR_RETURN(const Network::Step step, NextStep(weights));
    RETURN_IF_ERROR(network_.Forward(step));
    ASSIGN_OR_RETURN(const void* outputs, network_.output().ReadOnHost());
    consume({static_cast<const float*>(outputs), step.batch * output_count_});
  }
  return absl::OkStatus();
}

absl::StatusOr<Network::Step> Replica::NextStep(Buffer& weights) {
  if (stop_.stop_requested()) return absl::CancelledError("the worker is stopping");
  ASSIGN_OR_RETURN(const Batch batch, feeder_.Next());
  return Network::Step{batch.size, batch.features, batch.targets, &weights, &totals_};
}

absl::Status Replica::ResetForTraining() {
  for (const StateKind kind : {kFirstMoment, kSecondMoment, kMeanGradient}) {
    if (const std::optional<float> value = InitialState(job_.local_optimizer(), kind)) {
      RETURN_IF_ERROR(Fill(state_[kind], *value));
    }
  }
  return Fill(totals_, 0);
}

absl::Status Replica::SetArguments(const v1::Assignment& assignment, int minibatch) {
  StepArguments arguments{RandomBits(assignment.seed(), minibatch), {}};
  if (job_.has_local_optimizer()) {
    arguments.optimizer =
        MakeStep(job_.local_optimizer(), minibatch + 1, assignment.lr_factors(minibatch));
  }
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({arguments_.Write()}));
  return device_.Store(arguments, arguments_.data<StepArguments>());
}

absl::Status Replica::Accumulate(bool first, Buffer& sum) {
  ASSIGN_OR_RETURN(const Pins pins,
                   cache_.Pin({gradient_.Read(), first ? sum.Write() : sum.Update()}));
  if (first) return device_.Scale(1, gradient_.data(), sum.data(), size_, nullptr);
  return device_.Add(sum.data(), 1, gradient_.data(), sum.data(), size_);
}

absl::Status Replica::StepLocally(Buffer& weights) {
  ASSIGN_OR_RETURN(const Pins pins,
                   cache_.Pin({arguments_.Read(), gradient_.Update(), weights.Read(),
                               local_weights_.Write(), state_[kFirstMoment].Update(),
                               state_[kSecondMoment].Update(), state_[kMeanGradient].Update()}));
  if (job_.local_optimizer().has_clip_norm()) {
    RETURN_IF_ERROR(device_.Clip(job_.local_optimizer().clip_norm(), gradient_.data(), size_));
  }
  const UpdateOperands operands{
      gradient_.data(),
      weights.data(),
      local_weights_.data(),
      {state_[kFirstMoment].data(), state_[kSecondMoment].data(), state_[kMeanGradient].data()}};
  for (const Segment& segment : segments_) {
    RETURN_IF_ERROR(device_.Update(&arguments_.data<StepArguments>()->optimizer,
                                   operands.Slice(segment.begin, segment.end, segment.decay)));
  }
  return absl::OkStatus();
}

absl::Status Replica::WriteDelta(Buffer& start, Buffer& delta) {
  ASSIGN_OR_RETURN(const Pins pins,
                   cache_.Pin({start.Read(), local_weights_.Read(), delta.Write()}));
  return device_.Add(start.data(), -1, local_weights_.data(), delta.data(), size_);
}

absl::Status Replica::TakeShare(float share, Buffer& leaf) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({leaf.Update(), totals_.Update()}));
  return device_.Scale(share, leaf.data(), leaf.data(), size_, totals_.data<PassTotals>());
}

absl::Status Replica::Fill(Buffer& buffer, float value) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({buffer.Write()}));
  return device_.Fill(value, buffer.data(), buffer.capacity() / sizeof(float));
}

absl::StatusOr<PassTotals> Replica::ReadTotals() {
  ASSIGN_OR_RETURN(const void* bytes, totals_.ReadOnHost());
  PassTotals totals;
  std::memcpy(&totals, bytes, sizeof(totals));
  if (!std::isfinite(totals.loss.loss)) totals.non_finite = 1;
  return totals;
}

}  // namespace accrual

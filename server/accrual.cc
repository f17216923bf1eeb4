#include "server/accrual.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/muon.h"

namespace accrual {

Accrual::Accrual(const Plan& plan, const v1::Graph& graph, Floats weights)
    : plan_(plan),
      optimizer_(plan.job().optimizer()),
      corrects_staleness_(plan.job().training().consistency() == v1::Training::ASP &&
                          plan.job().training().staleness_correction()),
      segments_(MakeSegments(optimizer_, graph)),
      cpu_(MakeCpuDevice(1)),
      muon_workspace_(Floats::Allocate(MuonWorkspace(segments_))),
      snapshots_(graph.size()),
      current_{0, std::move(weights)} {
  const bool per_slot = corrects_staleness_ && optimizer_.type() == v1::Optimizer::SGD;
  for (const StateKind kind : {kFirstMoment, kSecondMoment, kMeanGradient}) {
    const std::optional<float> value = InitialState(optimizer_, kind);
    for (int i = 0; value && i < (per_slot ? plan.SlotsIn(0) : 1); ++i) {
      state_[kind].push_back(Floats::Filled(graph.size(), *value));
    }
  }
}

absl::Status Accrual::Add(Contribution contribution) {
  const v1::Training& training = plan_.job().training();
  if (training.consistency() == v1::Training::ASP) return Update(contribution);
  if (training.accrue()) return AddToRound(std::move(contribution));
  return AddInSlotOrder(std::move(contribution));
}

absl::Status Accrual::AddToRound(Contribution contribution) {
  const int slots = plan_.SlotsIn(contribution.round);
  if (!round_sum_) round_sum_.emplace(slots);
  round_sum_->Add(contribution.first, contribution.count, std::move(contribution.values),
                  [](const Floats& left, const Floats& right) {
                    AddFloats(left.data(), 1, right.data(), left.data(), left.size());
                  });
  if (!round_sum_->complete()) return absl::OkStatus();
  const Contribution round{contribution.round, 0, slots, contribution.version,
                           round_sum_->TakeSum()};
  round_sum_.reset();
  return Update(round);
}

// The version stands still until the round is whole, so a slot that is done again sees the same.
absl::Status Accrual::AddInSlotOrder(Contribution contribution) {
  const size_t slots = plan_.SlotsIn(contribution.round);
  const int slot = contribution.first;
  waiting_[slot] = std::move(contribution);
  if (waiting_.size() < slots) return absl::OkStatus();
  for (const auto& entry : std::exchange(waiting_, {})) RETURN_IF_ERROR(Update(entry.second));
  return absl::OkStatus();
}

absl::Status Accrual::Update(const Contribution& contribution) {
  const v1::Training& training = plan_.job().training();
  int64_t examples = 0;
  for (int i = 0; i < contribution.count; ++i) {
    examples += plan_.ExamplesOf(contribution.round, contribution.first + i);
  }
  // A delta already carries the schedule, from the local steps.
  const double factor = training.push() == v1::Training::DELTA
                            ? 1
                            : plan_.LrFactor(static_cast<double>(examples_),
                                             static_cast<double>(examples_ + examples));

  // With the correction, a contribution stands in for its whole round and moves the weights by
  // its part of that round's step. So ASP moves as far in a round as BSP, with any optimizer.
  double part = 1;
  if (corrects_staleness_) {
    part = training.reduction() == v1::Training::MEAN
               ? static_cast<double>(examples) /
                     static_cast<double>(plan_.ExamplesIn(contribution.round))
               : 1.0 / plan_.SlotsIn(contribution.round);
  }
  const bool per_slot = corrects_staleness_ && optimizer_.type() == v1::Optimizer::SGD;
  // Adagrad's sum of squares and its decay must grow by the round too.
  const bool sums_by_round = corrects_staleness_ && optimizer_.type() == v1::Optimizer::ADAGRAD;
  ModelStep step =
      MakeStep(optimizer_, (per_slot || sums_by_round ? contribution.round : current_.version) + 1,
               factor * part);
  if (sums_by_round) step.elementwise.beta_gain = static_cast<float>(part);
  step.elementwise.nesterov |= per_slot;
  double scale = 1 / part;
  if (optimizer_.has_clip_norm()) {
    const double norm = L2Norm(contribution.values.data(), contribution.values.size());
    scale *= NormRule::Clip(optimizer_.clip_norm()).FactorFor(scale * norm);
  }
  step.elementwise.gradient_scale = step.direction.gradient_scale = static_cast<float>(scale);

  Floats updated = snapshots_.Acquire();
  const int slot = contribution.first;
  const UpdateOperands operands{
      contribution.values.data(),
      current_.weights.data(),
      updated.data(),
      {State(kFirstMoment, slot), State(kSecondMoment, slot), State(kMeanGradient, slot)}};
  RETURN_IF_ERROR(Apply(step, operands));

  const int64_t staleness = current_.version - contribution.version;
  staleness_ = {staleness_.sum + staleness, std::max(staleness_.max, staleness)};
  current_ = {current_.version + 1, std::move(updated)};
  examples_ += examples;
  lr_ = optimizer_.lr() * factor;
  return absl::OkStatus();
}

absl::Status Accrual::Apply(const ModelStep& step, const UpdateOperands& operands) {
  for (const Segment& segment : segments_) {
    ASSIGN_OR_RETURN(const SegmentUpdate update, PrepareUpdate(*cpu_, optimizer_, segment, &step,
                                                               operands, muon_workspace_.data()));
    if (!UpdateWeights(*update.step, update.operands)) {
      return absl::OutOfRangeError("the weights became NaN or infinite");
    }
  }
  return absl::OkStatus();
}

float* Accrual::State(StateKind kind, int slot) {
  const std::vector<Floats>& buffers = state_[kind];
  return buffers.empty() ? nullptr : buffers[buffers.size() == 1 ? 0 : slot].data();
}

}  // namespace accrual

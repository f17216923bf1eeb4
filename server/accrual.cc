#include "server/accrual.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/muon.h"
#include "server/layout.h"

namespace accrual {
namespace {

// In the order in which checkpoints hold them.
constexpr std::array<StateKind, kStateKinds> kKinds = {kFirstMoment, kSecondMoment, kMeanGradient};

bool CorrectsStaleness(const v1::Job& job) {
  return job.training().consistency() == v1::Training::ASP && job.training().staleness_correction();
}

bool MomentumPerSlot(const v1::Job& job) {
  return CorrectsStaleness(job) && job.optimizer().type() == v1::Optimizer::SGD;
}

int BuffersOf(const Plan& plan, StateKind kind) {
  if (!InitialState(plan.job().optimizer(), kind)) return 0;
  return MomentumPerSlot(plan.job()) ? plan.SlotsIn(0) : 1;
}

}  // namespace

int StateBuffers(const Plan& plan) {
  int count = 0;
  for (const StateKind kind : kKinds) count += BuffersOf(plan, kind);
  return count;
}

Accrual::Accrual(const Plan& plan, const v1::Graph& graph, const v1::Shard& shard,
                 v1::Position position, std::vector<Floats> buffers)
    : plan_(plan),
      optimizer_(plan.job().optimizer()),
      segments_(SegmentsOf(optimizer_, graph, shard)),
      cpu_(MakeCpuDevice(1)),
      muon_workspace_(Floats::Allocate(MuonWorkspace(segments_))),
      snapshots_(SizeOf(shard)),
      position_(std::move(position)),
      weights_(std::move(buffers.front())) {
  size_t next = 1;
  for (const StateKind kind : kKinds) {
    const float initial = InitialState(optimizer_, kind).value_or(0);
    for (int i = 0; i < BuffersOf(plan, kind); ++i) {
      state_[kind].push_back(buffers.size() > 1 ? std::move(buffers.at(next++))
                                                : Floats::Filled(SizeOf(shard), initial));
    }
  }
  // A slot without rows stands at the job's end, which moves when the epochs are raised.
  position_.mutable_rounds()->Resize(plan.slots(), 0);
  for (int slot = 0; slot < plan.slots(); ++slot) {
    position_.set_rounds(slot, plan.NextRound(position_.rounds(slot), slot));
  }
}

void Accrual::Add(Contribution contribution) {
  const v1::Training& training = plan_.job().training();
  if (training.consistency() == v1::Training::ASP) return due_.push_back(std::move(contribution));
  if (training.accrue()) return AddToRound(std::move(contribution));
  AddInSlotOrder(std::move(contribution));
}

void Accrual::AddToRound(Contribution contribution) {
  const int slots = plan_.SlotsIn(contribution.round);
  if (!round_sum_) round_sum_.emplace(slots);
  round_sum_->Add(contribution.first, contribution.count, std::move(contribution.values),
                  [](const Floats& left, const Floats& right) {
                    AddFloats(left.data(), 1, right.data(), left.data(), left.size());
                  });
  if (!round_sum_->complete()) return;
  due_.push_back({contribution.round, 0, slots, contribution.version, round_sum_->TakeSum()});
  round_sum_.reset();
}

// The version stands still until the round is whole, so a slot that is done again sees the same.
void Accrual::AddInSlotOrder(Contribution contribution) {
  const size_t slots = plan_.SlotsIn(contribution.round);
  const int slot = contribution.first;
  waiting_[slot] = std::move(contribution);
  if (waiting_.size() < slots) return;
  for (auto& entry : std::exchange(waiting_, {})) due_.push_back(std::move(entry.second));
}

std::vector<double> Accrual::Squares() const {
  std::vector<double> sums;
  for (const Segment& segment : segments_) {
    for (size_t i = segment.begin; i < segment.end; i += kBlockElements) {
      sums.push_back(
          BlockSquares(due_.front().values.data() + i, std::min(kBlockElements, segment.end - i)));
    }
  }
  return sums;
}

absl::Status Accrual::Update(double norm) {
  const Contribution contribution = std::move(due_.front());
  due_.pop_front();
  const int first = contribution.first;
  const int64_t examples = plan_.ExamplesOf(contribution.round, first, contribution.count);
  // A delta already carries the schedule, from the local steps.
  const double factor = plan_.job().training().push() == v1::Training::DELTA
                            ? 1
                            : plan_.LrFactor(static_cast<double>(position_.examples()),
                                             static_cast<double>(position_.examples() + examples));
  Floats updated = snapshots_.Acquire();
  const UpdateOperands operands{
      contribution.values.data(),
      weights_.data(),
      updated.data(),
      {State(kFirstMoment, first), State(kSecondMoment, first), State(kMeanGradient, first)}};
  RETURN_IF_ERROR(Apply(StepFor(contribution, examples, factor, norm), operands));

  weights_ = std::move(updated);
  const int64_t staleness = position_.version() - contribution.version;
  position_.set_staleness_sum(position_.staleness_sum() + staleness);
  position_.set_staleness_max(std::max(position_.staleness_max(), staleness));
  position_.set_version(position_.version() + 1);
  position_.set_examples(position_.examples() + examples);
  position_.set_lr(optimizer_.lr() * factor);
  for (int slot = first; slot < first + contribution.count; ++slot) {
    position_.set_rounds(slot, plan_.NextRound(contribution.round + 1, slot));
  }
  return absl::OkStatus();
}

ModelStep Accrual::StepFor(const Contribution& contribution, int64_t examples, double factor,
                           double norm) const {
  const v1::Job& job = plan_.job();
  // With the correction, a contribution stands in for its whole round and moves the weights by
  // its part of that round's step. So ASP moves as far in a round as BSP, with any optimizer.
  double part = 1;
  if (CorrectsStaleness(job)) {
    part = job.training().reduction() == v1::Training::MEAN
               ? static_cast<double>(examples) /
                     static_cast<double>(plan_.ExamplesIn(contribution.round))
               : 1.0 / plan_.SlotsIn(contribution.round);
  }
  // Adagrad's sum of squares and its decay must grow by the round too.
  const bool sums_by_round = CorrectsStaleness(job) && optimizer_.type() == v1::Optimizer::ADAGRAD;
  const int64_t steps_before = MomentumPerSlot(job) || sums_by_round
                                   ? contribution.round - position_.optimizer_round()
                                   : position_.version() - position_.optimizer_version();
  ModelStep step = MakeStep(optimizer_, steps_before + 1, factor * part);
  if (sums_by_round) step.elementwise.beta_gain = static_cast<float>(part);
  step.elementwise.nesterov |= MomentumPerSlot(job);
  double scale = 1 / part;
  if (clips()) scale *= NormRule::Clip(optimizer_.clip_norm()).FactorFor(scale * norm);
  step.elementwise.gradient_scale = step.direction.gradient_scale = static_cast<float>(scale);
  return step;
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

std::vector<Floats> Accrual::CopyBuffers() const {
  std::vector<Floats> buffers = {weights_};  // Immutable, so shared.
  for (const StateKind kind : kKinds) {
    for (const Floats& state : state_[kind]) buffers.push_back(state.Copy());
  }
  return buffers;
}

float* Accrual::State(StateKind kind, int slot) {
  const std::vector<Floats>& buffers = state_[kind];
  return buffers.empty() ? nullptr : buffers[buffers.size() == 1 ? 0 : slot].data();
}

}  // namespace accrual

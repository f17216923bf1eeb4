#include "server/shard/parameter_store.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "common/base/host.h"
#include "common/base/status.h"
#include "common/tensor/graph.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/muon.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

// In the order in which checkpoints hold them.
constexpr std::array<StateKind, kStateKinds> kKinds = {kFirstMoment, kSecondMoment, kMeanGradient};

bool CorrectsStaleness(const v1::Job& job) {
  return job.training().consistency() == v1::Training::ASP && job.training().staleness_correction();
}

bool MomentumPerSlot(const v1::Job& job) {
  const auto is_sgd = [](const v1::Optimizer& group) { return group.type() == v1::Optimizer::SGD; };
  return CorrectsStaleness(job) && is_sgd(job.optimizer()) &&
         std::ranges::all_of(job.script().groups(), is_sgd);
}

int BuffersOf(const Plan& plan, StateKind kind) {
  const auto keeps = [&](const v1::Optimizer& group) {
    return InitialState(group, kind).has_value();
  };
  if (std::ranges::none_of(GroupsOf(plan.job()), keeps)) return 0;
  return MomentumPerSlot(plan.job()) ? plan.SlotsIn(0) : 1;
}

double LrFactorOf(const Contribution& contribution, int group) {
  return contribution.rates.empty() ? 1 : contribution.rates[group].lr_factor();
}

// No piece reaches across one of `cuts`.
std::vector<Segment> CutPieces(const std::vector<Segment>& segments,
                               const std::set<int64_t>& cuts = {}) {
  std::vector<Segment> pieces;
  for (const Segment& segment : segments) {
    for (size_t begin = segment.begin; begin < segment.end; begin = pieces.back().end) {
      Segment& piece = pieces.emplace_back(segment);
      piece.begin = begin;
      piece.end = std::min(begin + kPieceElements, segment.end);
      if (const auto cut = cuts.upper_bound(static_cast<int64_t>(begin)); cut != cuts.end()) {
        piece.end = std::min<size_t>(piece.end, *cut);
      }
    }
  }
  return pieces;
}

}  // namespace

// Waking a thread costs about as much as a piece, and a few threads use up the memory's bandwidth.
int ThreadsFor(const v1::Shard& shard) {
  const auto useful = static_cast<int>(std::min<size_t>(SizeOf(shard) / (4 * kPieceElements), 16));
  return useful > 1 ? std::min(useful, UsableCpus()) : 1;
}

int StateBuffers(const Plan& plan) {
  int count = plan.job().has_ema() ? 1 : 0;
  for (const StateKind kind : kKinds) count += BuffersOf(plan, kind);
  return count;
}

ParameterStore::ParameterStore(const Plan& plan, const v1::Graph& graph, const v1::Shard& shard,
                               v1::Position position, std::vector<HostBuffer> buffers,
                               ThreadPool& threads)
    : plan_(plan),
      optimizer_(plan.job().optimizer()),
      groups_(GroupsOf(plan.job())),
      graph_(graph),
      shard_(shard),
      whole_(WholeOf(SegmentsOf(optimizer_, graph, shard))),
      latest_(whole_),
      threads_(threads),
      cpu_(MakeCpuDevice(1)),
      muon_workspace_(HostBuffer::Allocate(MuonWorkspace(whole_.segments))),
      snapshots_(SizeOf(shard)),
      position_(std::move(position)),
      weights_(std::move(buffers.front())) {
  size_t next = 1;
  for (const StateKind kind : kKinds) {
    for (int i = 0; i < BuffersOf(plan, kind); ++i) {
      if (buffers.size() > 1) {
        state_[kind].push_back(std::move(buffers.at(next++)));
        continue;
      }
      float* state = state_[kind].emplace_back(HostBuffer::Allocate(SizeOf(shard))).data();
      for (const Segment& segment : whole_.segments) {
        std::fill(state + segment.begin, state + segment.end,
                  InitialState(groups_[segment.group], kind).value_or(0));
      }
    }
  }
  if (plan.job().has_ema()) ema_ = buffers.size() > 1 ? buffers.at(next) : weights_.Copy();
  if (const v1::Training& training = plan.job().training(); !training.has_loss_scale()) {
    position_.clear_loss_scale();
  } else if (position_.loss_scale() == 0) {
    position_.set_loss_scale(training.loss_scale().init_scale());
  }
  position_.mutable_table_steps()->Resize(graph.tables_size(), 0);
  // A slot without rows stands at the job's end, which moves when the epochs are raised.
  position_.mutable_rounds()->Resize(plan.slots(), 0);
  for (int slot = 0; slot < plan.slots(); ++slot) {
    position_.set_rounds(slot, plan.NextRound(position_.rounds(slot), slot));
  }
}

ParameterStore::Parts ParameterStore::WholeOf(const std::vector<Segment>& segments) {
  return {{}, {}, 0, segments, CutPieces(segments)};
}

ParameterStore::Parts ParameterStore::Cut(const std::set<int>& unused,
                                          const std::set<int>& written) const {
  v1::Graph graph = graph_;
  const auto& skipped = position_.skipped_updates();
  std::set<int64_t> cuts;
  for (int i = 0; i < graph.parameters_size(); ++i) {
    v1::Parameter& parameter = *graph.mutable_parameters(i);
    if (skipped.contains(i) || skipped.contains(i - 1))
      cuts.insert(parameter.offset() - shard_.begin());
    if (parameter.frozen() && written.contains(i)) {
      parameter.set_frozen(false);
      parameter.set_kind(v1::Parameter::MEAN);
    } else if (IsTrained(parameter) && unused.contains(i)) {
      parameter.set_frozen(true);
    }
  }
  const std::vector<Segment> segments = SegmentsOf(optimizer_, graph, shard_);
  return {unused, written, skipped.size(), segments, CutPieces(segments, cuts)};
}

std::vector<double> ParameterStore::Squares(const Contribution& gradient) {
  constexpr size_t kBlocksInPiece = kPieceElements / kBlockElements;
  constexpr double kNoBlock = -1;
  std::vector<double> sums(whole_.pieces.size() * kBlocksInPiece, kNoBlock);
  threads_.Run(whole_.pieces.size(), [&](size_t index) {
    const Segment& piece = whole_.pieces[index];
    double* sum = &sums[index * kBlocksInPiece];
    for (size_t i = piece.begin; i < piece.end; i += kBlockElements) {
      *sum++ =
          piece.role == Segment::Role::kTrained
              ? BlockSquares(gradient.values.data() + i, std::min(kBlockElements, piece.end - i))
              : 0;
    }
  });
  std::erase(sums, kNoBlock);
  return sums;
}

absl::Status ParameterStore::Update(const Contribution& contribution, double norm) {
  const int first = contribution.first;
  const int64_t examples = plan_.ExamplesOf(contribution.round, first, contribution.count);
  const double factor = ScheduleFactor(examples);
  HostBuffer updated = snapshots_.Acquire();
  const UpdateOperands operands{
      contribution.values.data(),
      weights_.data(),
      updated.data(),
      {State(kFirstMoment, first), State(kSecondMoment, first), State(kMeanGradient, first)}};
  Steps steps;
  const auto prepare = [&](int group, int64_t skipped) {
    if (steps.contains({group, skipped})) return;
    steps[{group, skipped}] = StepFor(contribution, examples, factor, norm, group, skipped);
  };
  for (int group = 0; group < std::ssize(groups_); ++group) prepare(group, 0);
  for (const auto& [index, skipped] : position_.skipped_updates()) {
    prepare(graph_.parameters(index).group(), skipped);
  }
  RETURN_IF_ERROR(AdaptLossScale(contribution.overflow));
  RETURN_IF_ERROR(Apply(steps, AveragingFor(contribution, examples), operands, contribution));
  weights_ = std::move(updated);
  position_.set_lr(optimizer_.lr() * factor * LrFactorOf(contribution, 0));
  Advance(contribution, examples);
  return absl::OkStatus();
}

absl::Status ParameterStore::AdaptLossScale(bool overflow) {
  // Below the least, float16 would hold none of a gradient.
  constexpr double kLeast = 0x1p-24;
  constexpr double kMost = 0x1p100;
  if (!plan_.job().training().has_loss_scale()) return absl::OkStatus();
  const v1::LossScale& rule = plan_.job().training().loss_scale();
  position_.set_updates_at_scale(position_.updates_at_scale() + 1);
  if (!overflow && position_.updates_at_scale() < rule.growth_interval()) return absl::OkStatus();
  const double scale =
      position_.loss_scale() * (overflow ? rule.backoff_factor() : rule.growth_factor());
  if (overflow && scale < kLeast)
    return absl::OutOfRangeError("the gradient overflows at any loss scale");
  position_.set_loss_scale(static_cast<float>(std::min(scale, kMost)));
  position_.set_updates_at_scale(0);
  return absl::OkStatus();
}

void ParameterStore::Advance(const Contribution& contribution, int64_t examples) {
  for (const int index : contribution.unused) {
    if (index < 0 || index >= graph_.parameters_size()) continue;
    if (IsTrained(graph_.parameters(index))) ++(*position_.mutable_skipped_updates())[index];
  }
  for (const auto& [table, rows] : contribution.tables)
    ++position_.mutable_table_steps()->at(table);
  const int64_t staleness = position_.version() - contribution.version;
  position_.set_staleness_sum(position_.staleness_sum() + staleness);
  position_.set_staleness_max(std::max(position_.staleness_max(), staleness));
  position_.set_version(position_.version() + 1);
  position_.set_examples(position_.examples() + (plan_.stream() ? contribution.rows : examples));
  int64_t next = contribution.round + 1;
  position_.mutable_cursors()->Assign(contribution.cursors.begin(), contribution.cursors.end());
  if (plan_.stream() && std::ranges::all_of(contribution.cursors, &v1::Cursor::ended)) {
    position_.clear_cursors();
    next = (plan_.EpochOf(contribution.round) + 1) * plan_.rounds_per_epoch();
  }
  for (int slot = contribution.first; slot < contribution.first + contribution.count; ++slot) {
    position_.set_rounds(slot, plan_.NextRound(next, slot));
  }
}

double ParameterStore::ScheduleFactor(int64_t examples) const {
  // A delta already carries the schedule, from the local steps.
  if (plan_.job().training().push() == v1::Training::DELTA) return 1;
  return plan_.LrFactor(static_cast<double>(position_.examples()),
                        static_cast<double>(position_.examples() + examples));
}

// With the correction, a contribution is scaled up to its whole round and moves the weights by its
// part of that round's step. So ASP moves as far in a round as BSP, with any optimizer.
double ParameterStore::PartOfRound(const Contribution& contribution, int64_t examples) const {
  if (!CorrectsStaleness(plan_.job())) return 1;
  if (plan_.job().training().reduction() != v1::Training::MEAN)
    return 1.0 / plan_.SlotsIn(contribution.round);
  return static_cast<double>(examples) / static_cast<double>(plan_.ExamplesIn(contribution.round));
}

float ParameterStore::GradientScale(const Contribution& contribution, int64_t examples,
                                    double norm) const {
  double scale = 1 / PartOfRound(contribution, examples);
  // In the order of the slots. Where each weight is its rows, the factor is exactly 1.
  const double weight =
      std::accumulate(contribution.weights.begin(), contribution.weights.end(), 0.0);
  if (plan_.IsOneMean(contribution.round) && weight > 0)
    scale *= static_cast<double>(examples) / weight;
  if (clips()) scale *= NormRule::Clip(optimizer_.clip_norm()).FactorFor(scale * norm);
  return static_cast<float>(scale);
}

std::vector<RowStep> ParameterStore::RowSteps(const Contribution& contribution, double norm) const {
  const int64_t examples =
      plan_.ExamplesOf(contribution.round, contribution.first, contribution.count);
  std::vector<RowStep> steps;
  for (int index = 0; index < graph_.tables_size(); ++index) {
    const v1::Table& table = graph_.tables(index);
    v1::RowOptimizer settings = table.settings().optimizer();
    const double part = PartOfRound(contribution, examples);
    const bool scheduled = table.has_group() && table.group() < std::ssize(contribution.rates);
    const double factor =
        ScheduleFactor(examples) * part * (scheduled ? LrFactorOf(contribution, table.group()) : 1);
    // A scheduler cycles its group's first beta, and not one that the table has of its own.
    if (scheduled && contribution.rates[table.group()].has_momentum() &&
        !settings.betas().empty() &&
        std::ranges::equal(settings.betas(), groups_[table.group()].betas())) {
      settings.set_betas(0, contribution.rates[table.group()].momentum());
    }
    // As in StepFor, Adagrad counts by the round.
    const bool by_round =
        CorrectsStaleness(plan_.job()) && settings.type() != v1::RowOptimizer::SPARSE_ADAM;
    RowStep& step = steps.emplace_back(
        settings, position_.table_steps(index) / (by_round ? plan_.SlotsIn(0) : 1) + 1, factor);
    if (by_round) step.second_gain = static_cast<float>(part);
    step.gradient_scale = GradientScale(contribution, examples, norm);
  }
  return steps;
}

ModelStep ParameterStore::StepFor(const Contribution& contribution, int64_t examples, double factor,
                                  double norm, int group, int64_t skipped) const {
  v1::Optimizer settings = groups_[group];
  factor *= LrFactorOf(contribution, group);
  if (!contribution.rates.empty() && contribution.rates[group].has_momentum()) {
    const double momentum = contribution.rates[group].momentum();
    // A group without a momentum has no state for one.
    if (settings.momentum() > 0) settings.set_momentum(momentum);
    if (!settings.betas().empty()) settings.set_betas(0, momentum);
  }
  const v1::Job& job = plan_.job();
  const double part = PartOfRound(contribution, examples);
  // Adagrad's sum of squares and its decay must grow by the round too.
  const bool sums_by_round = CorrectsStaleness(job) && settings.type() == v1::Optimizer::ADAGRAD;
  const int64_t steps_before =
      MomentumPerSlot(job) || sums_by_round
          ? contribution.round - position_.optimizer_round() - skipped / plan_.SlotsIn(0)
          : position_.version() - position_.optimizer_version() - skipped;
  ModelStep step = MakeStep(settings, std::max<int64_t>(steps_before, 0) + 1, factor * part);
  if (sums_by_round) step.elementwise.beta_gain = static_cast<float>(part);
  step.elementwise.nesterov |= MomentumPerSlot(job);
  // A network with batch norm can turn a last bit into a tenth of its way within 20 updates.
  step.elementwise.fused = !job.script().groups().empty() && !MomentumPerSlot(job);
  step.elementwise.gradient_scale = step.direction.gradient_scale =
      GradientScale(contribution, examples, norm);
  return step;
}

int64_t ParameterStore::SkippedAt(size_t element) const {
  const auto& skipped = position_.skipped_updates();
  if (skipped.empty()) return 0;
  const auto after =
      std::ranges::upper_bound(graph_.parameters(), shard_.begin() + static_cast<int64_t>(element),
                               {}, &v1::Parameter::offset);
  const auto found = skipped.find(static_cast<int>(after - graph_.parameters().begin()) - 1);
  return found != skipped.end() ? found->second : 0;
}

bool ParameterStore::Averaging::Apply(Segment::Role role, const UpdateOperands& block) const {
  const float factor = role == Segment::Role::kWords ? 1 : rate;
  const bool finite = AddFloats(block.weights, -factor, block.gradient, block.updated, block.count);
  // A stale fall could take a variance below zero. None can be more than the contribution's part
  // of it.
  for (size_t i = 0; role == Segment::Role::kVariance && i < block.count; ++i) {
    block.updated[i] = std::max(block.updated[i], block.weights[i] * (1 - part));
  }
  return finite;
}

ParameterStore::Averaging ParameterStore::AveragingFor(const Contribution& contribution,
                                                       int64_t examples) const {
  if (plan_.job().training().reduction() == v1::Training::MEAN) {
    return {
        1, static_cast<float>(examples) / static_cast<float>(plan_.ExamplesIn(contribution.round))};
  }
  const auto slots = static_cast<float>(plan_.SlotsIn(contribution.round));
  return {1 / slots, static_cast<float>(contribution.count) / slots};
}

absl::Status ParameterStore::Apply(const Steps& steps, const Averaging& averaging,
                                   const UpdateOperands& operands,
                                   const Contribution& contribution) {
  if (latest_.unused != contribution.unused || latest_.written != contribution.written ||
      latest_.behind != position_.skipped_updates().size()) {
    latest_ = Cut(contribution.unused, contribution.written);
  }
  std::atomic<bool> finite = true;
  threads_.Run(latest_.pieces.size(), [&](size_t index) {
    const Segment& piece = latest_.pieces[index];
    if (piece.rows > 0) return;
    if (piece.role == Segment::Role::kFrozen) {
      std::copy(operands.weights + piece.begin, operands.weights + piece.end,
                operands.updated + piece.begin);
      return Average(piece.role, operands.weights, piece.begin, piece.end - piece.begin);
    }
    const bool trained = piece.role == Segment::Role::kTrained;
    const ModelStep& step = steps.at({piece.group, trained ? SkippedAt(piece.begin) : 0});
    alignas(64) std::array<float, kBlockElements> sum;  // It never leaves the nearest cache.
    for (size_t i = piece.begin; i < piece.end; i += kBlockElements) {
      UpdateOperands block =
          operands.Slice(i, std::min(i + kBlockElements, piece.end), piece.decay);
      block.gradient = contribution.SumBlock(i, block.count, sum.data());
      if (!(trained ? UpdateWeights(step.elementwise, block)
                    : averaging.Apply(piece.role, block))) {
        finite = false;
      }
      Average(piece.role, operands.updated, i, block.count);
    }
  });
  for (const Segment& segment : latest_.segments) {
    if (segment.rows == 0) continue;
    const ModelStep& step = steps.at({0, SkippedAt(segment.begin)});
    ASSIGN_OR_RETURN(const SegmentUpdate update, PrepareUpdate(*cpu_, optimizer_, segment, &step,
                                                               operands, muon_workspace_.data()));
    if (!UpdateWeights(*update.step, update.operands)) finite = false;
    Average(segment.role, operands.updated, segment.begin, segment.end - segment.begin);
  }
  return finite ? absl::OkStatus() : absl::OutOfRangeError("the weights became NaN or infinite");
}

// As ema += (1 - decay) * (weights - ema), which leaves a tensor that never moves as it is.
void ParameterStore::Average(Segment::Role role, const float* weights, size_t begin, size_t count) {
  if (!ema_) return;
  if (role == Segment::Role::kWords) {
    std::copy_n(weights + begin, count, ema_.data() + begin);
    return;
  }
  const auto rate = static_cast<float>(1 - plan_.job().ema().decay());
  alignas(64) std::array<float, kBlockElements> gap;
  for (size_t i = begin; i < begin + count; i += kBlockElements) {
    const size_t size = std::min(kBlockElements, begin + count - i);
    AddFloats(weights + i, -1, ema_.data() + i, gap.data(), size);
    AddFloats(ema_.data() + i, rate, gap.data(), ema_.data() + i, size);
  }
}

std::vector<HostBuffer> ParameterStore::Buffers() const {
  std::vector<HostBuffer> buffers = {weights_};
  for (const StateKind kind : kKinds) {
    buffers.insert(buffers.end(), state_[kind].begin(), state_[kind].end());
  }
  if (ema_) buffers.push_back(ema_);
  return buffers;
}

std::vector<HostBuffer> ParameterStore::CopyBuffers() const {
  std::vector<HostBuffer> buffers = Buffers();
  // The weights are immutable, and so shared.
  for (size_t i = 1; i < buffers.size(); ++i) buffers[i] = buffers[i].Copy();
  return buffers;
}

float* ParameterStore::State(StateKind kind, int slot) {
  const std::vector<HostBuffer>& buffers = state_[kind];
  return buffers.empty() ? nullptr : buffers[buffers.size() == 1 ? 0 : slot].data();
}

}  // namespace accrual

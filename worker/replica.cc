#include "worker/replica.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/tensor/graph.h"
#include "common/tensor/shape.h"

namespace accrual {
namespace {

int64_t MaxBatch(const v1::Job& job, const std::vector<const Dataset*>& datasets) {
  return std::min<int64_t>(job.training().batch_size(),
                           std::ranges::max(datasets, {}, &Dataset::rows)->rows());
}

// Rows that are shifted by a mean are sparse no more.
bool MultipliesSparsely(const v1::Graph& graph, const std::vector<const Dataset*>& datasets) {
  const auto is_sparse = [](const Dataset* dataset) {
    return dataset->examples().sparse() != nullptr &&
           std::ranges::all_of(dataset->scalings(), [](Scaling one) { return one.shift == 0; });
  };
  return graph.input_shape_size() == 1 && StartsWithLinear(graph) &&
         std::ranges::all_of(datasets, is_sparse);
}

}  // namespace

Replica::Replica(const v1::Job& job, const v1::Graph& graph,
                 const std::vector<const Dataset*>& datasets, Device& device, BufferCache& cache,
                 std::stop_token stop, std::function<void()> on_minibatch, RowSource row_source)
    : job_(job),
      graph_(graph),
      like_(*datasets.front()),
      max_batch_(MaxBatch(job, datasets)),
      sparse_(MultipliesSparsely(graph, datasets)),
      two_classes_(ClassCount(job, graph) == 2),
      size_(graph.size()),
      statistics_(StatisticsCount(graph)),
      device_(device),
      cache_(cache),
      stop_(std::move(stop)),
      on_minibatch_(std::move(on_minibatch)),
      row_source_(std::move(row_source)),
      network_(graph, job, max_batch_, sparse_, device, cache),
      optimizer_(job.local_optimizer(), graph, device, cache),
      arguments_(cache, sizeof(StepArguments)),
      totals_(cache, sizeof(PassTotals)),
      gradient_(cache, size_ * sizeof(float)),
      replayer_(device, cache) {}

absl::Status Replica::CheckFits() {
  ASSIGN_OR_RETURN(const size_t needed, BytesNeeded(max_batch_));
  if (needed <= cache_.budget()) return absl::OkStatus();
  int64_t fits = 0;
  for (int64_t too_large = max_batch_; too_large - fits > 1;) {
    const int64_t batch = (fits + too_large) / 2;
    ASSIGN_OR_RETURN(const size_t bytes, BytesNeeded(batch));
    (bytes <= cache_.budget() ? fits : too_large) = batch;
  }
  return BadInput("one operation needs ", FormatCount(static_cast<int64_t>(needed)),
                  " bytes of device memory, and ",
                  FormatCount(static_cast<int64_t>(cache_.budget())),
                  " are available; raise --device-memory, or ",
                  fits > 0 ? absl::StrCat("lower training.batch_size to ", fits)
                           : "use a smaller model, since no batch size fits");
}

// Buffers take no memory until they are pinned, so a dry run costs only the planning.
absl::StatusOr<size_t> Replica::BytesNeeded(int64_t batch) {
  Buffer features(cache_, sparse_ ? 0 : batch * like_.feature_count() * sizeof(float));
  Buffer targets(cache_, batch * like_.target_count() * sizeof(float));
  Buffer weights(cache_, gradient_.capacity());
  ASSIGN_OR_RETURN(const size_t layers, Network(graph_, job_, batch, sparse_, device_, cache_)
                                            .LargestOperation({batch, &features, &targets, &weights,
                                                               &totals_, &arguments_, &gradient_}));
  if (!job_.has_local_optimizer()) return layers;
  return std::max(layers,
                  BufferCache::Footprint(optimizer_.StepUses(weights, gradient_, arguments_, {})));
}

absl::Status Replica::Prepare(const Dataset& dataset, const Selection& selection) {
  std::unique_ptr<Feeder>& feeder = feeders_[&dataset];
  if (!feeder && !graph_.tables().empty()) {
    feeder = std::make_unique<EmbeddingFeeder>(dataset, max_batch_, graph_, row_source_,
                                               network_.embedded(), device_, cache_);
  } else if (!feeder && sparse_) {
    feeder = MakeSparseFeeder(dataset, max_batch_, device_, cache_);
  } else if (!feeder && SuitsBlockFeeder(dataset, max_batch_, cache_)) {
    feeder = MakeBlockFeeder(dataset, max_batch_, device_, cache_, network_.image_target());
  } else if (!feeder) {
    feeder = MakeHostFeeder(dataset, max_batch_, device_, cache_);
  }
  feeder_ = feeder.get();
  data_seconds_ = 0;
  const std::span<const float> class_weights = network_.class_weights();
  const bool needs_classes =
      dataset.target_count() == 1 && (two_classes_ || !class_weights.empty());
  classes_.resize(needs_classes ? selection.rows.size() : 0);
  if (needs_classes) dataset.GatherTargets(selection.rows, classes_.data());
  weight_ = class_weights.empty() ? static_cast<double>(selection.rows.size()) : 0;
  for (size_t i = 0; !class_weights.empty() && i < classes_.size(); ++i) {
    weight_ += class_weights[static_cast<size_t>(classes_[i])];
  }
  return Timed(data_seconds_, [&] { return feeder_->Start(selection); });
}

absl::StatusOr<PassTotals> Replica::Train(const v1::Assignment& assignment, Buffer& weights,
                                          Buffer& leaf, const Network::Overlap& overlap) {
  const absl::Cleanup stop_feeder = [&] { feeder_->Stop(); };
  const bool push_delta = job_.training().push() == v1::Training::DELTA;
  RETURN_IF_ERROR(cache_.Prefetch(weights));
  RETURN_IF_ERROR(ResetTotals());
  RETURN_IF_ERROR(optimizer_.Start());
  const float share = assignment.share();
  const auto weighted = static_cast<float>(share * (weight_ / assignment.rows_size()));
  pass_ = {&overlap, &leaf, share, assignment.weighted() ? weighted : share, size_};
  Network::Overlap first_overlap;
  for (int minibatch = 0; feeder_->has_next(); ++minibatch) {
    const bool first = minibatch == 0;
    ASSIGN_OR_RETURN(Network::Step step, NextStep(first ? weights : optimizer_.weights()));
    Sequel sequel{.sum = {}, .steps = push_delta || feeder_->has_next()};
    step.arguments = &arguments_;
    // The leaf is the accumulator, and a pass of one minibatch needs no other buffer.
    step.gradient = first && !sequel.steps ? &leaf : &gradient_;
    if (first) step.overlap = &(first_overlap = OverlapOfFirstStep(step.gradient == &leaf));
    if (!push_delta && step.gradient != &leaf) sequel.sum = first ? leaf.Write() : leaf.Update();
    RETURN_IF_ERROR(SetArguments(assignment, minibatch));
    const bool replays = replayer_.enabled() && !sparse_ && graph_.tables().empty();
    RETURN_IF_ERROR(replays ? ReplayTrainStep(step, sequel) : TrainStep(step, sequel));
    if (first) network_.SwitchTo(weights);  // Buckets that came during the step are packed too.
    if (sequel.steps) optimizer_.CountStep();
    gradient_.Discard();
  }
  if (push_delta) RETURN_IF_ERROR(WriteDelta(weights, leaf));
  RETURN_IF_ERROR(ScaleLeaf(0));
  // One wait then covers the totals and the last buckets.
  RETURN_IF_ERROR(totals_.StartReadOnHost());
  if (overlap.on_gradient) RETURN_IF_ERROR(overlap.on_gradient(0));
  ASSIGN_OR_RETURN(const PassTotals totals, ReadTotals());
  optimizer_.Finish(/*sound=*/totals.non_finite == 0);
  return totals;
}

// A model with tables takes no local steps, so the pass was one minibatch.
absl::StatusOr<RowSet> Replica::RowGradients() {
  const auto* feeder = dynamic_cast<const EmbeddingFeeder*>(feeder_);
  if (feeder == nullptr) return RowSet();
  ASSIGN_OR_RETURN(const void* gradient, network_.embedded_gradient().ReadOnHost());
  return feeder->Collect(static_cast<const float*>(gradient), pass_.weighted_share);
}

Network::Overlap Replica::OverlapOfFirstStep(bool writes_leaf) {
  Network::Overlap overlap{pass_.overlap->cuts};
  if (pass_.overlap->await_weights) {
    overlap.await_weights = [this](size_t end) {
      return replayer_.Interrupt([this, end] { return pass_.overlap->await_weights(end); });
    };
  }
  if (pass_.overlap->on_gradient && writes_leaf) {
    overlap.uses = pass_.overlap->uses;
    overlap.on_gradient = [this](size_t begin) {
      return replayer_.Interrupt([this, begin] {
        RETURN_IF_ERROR(ScaleLeaf(begin));
        return pass_.overlap->on_gradient(begin);
      });
    };
  }
  return overlap;
}

// Multiplies what is left of the leaf from `begin` on by its share.
absl::Status Replica::ScaleLeaf(size_t begin) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({pass_.leaf->Update(), totals_.Update()}));
  const auto scale = [&](float share, size_t from, size_t to) {
    if (from == to) return absl::OkStatus();
    float* values = pass_.leaf->data() + from;
    return device_.Scale(share, values, values, to - from, totals_.data<PassTotals>());
  };
  const size_t end = std::exchange(pass_.scaled_from, begin);
  // Running statistics are means over the rows, whatever the loss weighs them by.
  const size_t split =
      pass_.weighted_share == pass_.share ? begin : std::clamp(statistics_, begin, end);
  RETURN_IF_ERROR(scale(pass_.share, begin, split));
  return scale(pass_.weighted_share, split, end);
}

absl::StatusOr<PassTotals> Replica::Validate(Buffer& weights, std::vector<Ranked>* ranked) {
  const absl::Cleanup stop_feeder = [&] { feeder_->Stop(); };
  RETURN_IF_ERROR(ResetTotals());
  for (size_t done = 0; feeder_->has_next();) {
    ASSIGN_OR_RETURN(const Network::Step step, NextStep(weights));
    RETURN_IF_ERROR(network_.Forward(step));
    RETURN_IF_ERROR(network_.Loss(step));
    if (two_classes_ && ranked != nullptr) RETURN_IF_ERROR(Rank(done, step.batch, *ranked));
    done += step.batch;
  }
  return ReadTotals();
}

// By the logits, since probabilities near 0 or 1 would round to ties.
absl::Status Replica::Rank(size_t first_row, int64_t rows, std::vector<Ranked>& ranked) {
  ASSIGN_OR_RETURN(const void* bytes, network_.output().ReadOnHost());
  const auto* logits = static_cast<const float*>(bytes);
  const bool pairs = job_.loss() == v1::Job::CROSS_ENTROPY;
  for (int64_t i = 0; i < rows; ++i) {
    ranked.push_back({pairs ? logits[2 * i + 1] - logits[2 * i] : logits[i],
                      classes_[first_row + i] > 0.5F ? 1.0F : 0.0F});
  }
  return absl::OkStatus();
}

absl::Status Replica::Predict(Buffer& weights,
                              const std::function<void(std::span<const float>)>& consume) {
  const absl::Cleanup stop_feeder = [&] { feeder_->Stop(); };
  const size_t width = ElementCount(OutputShape(graph_));
  while (feeder_->has_next()) {
    ASSIGN_OR_RETURN(const Network::Step step, NextStep(weights));
    RETURN_IF_ERROR(network_.Forward(step));
    ASSIGN_OR_RETURN(const void* outputs, network_.output().ReadOnHost());
    consume({static_cast<const float*>(outputs), step.batch * width});
  }
  return absl::OkStatus();
}

absl::StatusOr<Network::Step> Replica::NextStep(Buffer& weights) {
  if (stop_.stop_requested()) return absl::CancelledError("the worker is stopping");
  if (on_minibatch_) on_minibatch_();
  RETURN_IF_ERROR(device_.Pace());
  ASSIGN_OR_RETURN(const Batch batch, Timed(data_seconds_, [&] { return feeder_->Next(); }));
  return Network::Step{.batch = batch.size,
                       .features = batch.features,
                       .targets = batch.targets,
                       .weights = &weights,
                       .totals = &totals_,
                       .sparse = batch.sparse,
                       .packs = network_.SwitchTo(weights)};
}

absl::Status Replica::SetArguments(const v1::Assignment& assignment, int minibatch) {
  StepArguments arguments{RandomBits(assignment.seed(), minibatch), {}};
  if (job_.has_local_optimizer()) {
    arguments.optimizer =
        MakeStep(job_.local_optimizer(), optimizer_.steps() + 1, assignment.lr_factors(minibatch));
  }
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({arguments_.Write()}));
  return device_.Store(arguments, arguments_.data<StepArguments>());
}

absl::Status Replica::TrainStep(const Network::Step& step, const Sequel& sequel) {
  RETURN_IF_ERROR(network_.Forward(step));
  RETURN_IF_ERROR(network_.Loss(step));
  RETURN_IF_ERROR(network_.Backward(step));
  // The optimizer adds to the sum as it goes, if there is room for both.
  const bool together =
      sequel.steps && BufferCache::Footprint(optimizer_.StepUses(
                          *step.weights, gradient_, arguments_, sequel.sum)) <= cache_.budget();
  if (sequel.sum.buffer != nullptr && !together) RETURN_IF_ERROR(Accumulate(sequel.sum));
  if (!sequel.steps) return absl::OkStatus();
  return optimizer_.Step(*step.weights, gradient_, arguments_, together ? sequel.sum : Use{});
}

absl::Status Replica::ReplayTrainStep(const Network::Step& step, const Sequel& sequel) {
  std::vector<Use> uses = {step.features->Read(), step.targets->Read(), step.weights->Read(),
                           arguments_.Read(),     totals_.Update(),     step.gradient->Write()};
  RETURN_IF_ERROR(network_.AddOwnUses(step, uses));
  if (sequel.sum.buffer != nullptr) uses.push_back(sequel.sum);
  if (sequel.steps) {
    // The gradient has no content before the step, and is listed above.
    std::ranges::remove_copy(optimizer_.StepUses(*step.weights, gradient_, arguments_, {}),
                             std::back_inserter(uses), &gradient_, &Use::buffer);
  }
  const Network::Overlap none;
  const Network::Overlap& overlap = step.overlap != nullptr ? *step.overlap : none;
  uses.insert(uses.end(), overlap.uses.begin(), overlap.uses.end());
  const Replayer::Shape shape(step.batch, overlap.await_weights != nullptr,
                              overlap.on_gradient != nullptr);
  return replayer_.Run(shape, uses, [&] { return TrainStep(step, sequel); });
}

absl::Status Replica::Accumulate(const Use& sum) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({gradient_.Read(), sum}));
  float* values = sum.buffer->data();
  if (sum.access == Access::kWrite)
    return device_.Scale(1, gradient_.data(), values, size_, nullptr);
  return device_.Add(values, 1, gradient_.data(), values, size_);
}

absl::Status Replica::WriteDelta(Buffer& start, Buffer& delta) {
  Buffer& end = optimizer_.weights();
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({start.Read(), end.Read(), delta.Write()}));
  return device_.Add(start.data(), -1, end.data(), delta.data(), size_);
}

absl::Status Replica::ResetTotals() {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({totals_.Write()}));
  return device_.Fill(0, totals_.data(), sizeof(PassTotals) / sizeof(float));
}

absl::StatusOr<PassTotals> Replica::ReadTotals() {
  ASSIGN_OR_RETURN(const void* bytes, totals_.ReadOnHost());
  PassTotals totals;
  std::memcpy(&totals, bytes, sizeof(totals));
  if (!std::isfinite(totals.loss.loss)) totals.non_finite = 1;
  return totals;
}

}  // namespace accrual

#include "model/network.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/tensor/graph.h"
#include "kernels/sparse_linear.h"
#include "model/class_weights.h"
#include "model/lowering.h"

namespace accrual {
namespace {

LossKind ToLossKind(v1::Job::Loss loss) {
  if (loss == v1::Job::CROSS_ENTROPY) return LossKind::kCrossEntropy;
  return loss == v1::Job::MSE ? LossKind::kMse : LossKind::kBceWithLogits;
}

Precision ToPrecision(v1::Training::Precision precision) {
  if (precision == v1::Training::FP32) return Precision::kFp32;
  return precision == v1::Training::TF32 ? Precision::kTf32 : Precision::kBf16;
}

Buffer* If(bool wanted, Buffer* buffer) { return wanted ? buffer : nullptr; }

float* Address(const Buffer* buffer) { return buffer != nullptr ? buffer->data() : nullptr; }

float* Address(const Buffer* buffer, const v1::Parameter* parameter) {
  return parameter != nullptr ? buffer->data() + parameter->offset() : nullptr;
}

void Reserve(std::unique_ptr<Buffer>& buffer, size_t bytes, BufferCache& cache) {
  if (bytes > buffer->capacity()) buffer = std::make_unique<Buffer>(cache, bytes);
}

const uint64_t* Seed(const Buffer* arguments) {
  return arguments != nullptr ? &arguments->data<StepArguments>()->seed : nullptr;
}

}  // namespace

Network::Network(const v1::Graph& graph, const v1::Job& job, int64_t max_batch, bool sparse,
                 Device& device, BufferCache& cache)
    : device_(device),
      cache_(cache),
      max_batch_(max_batch),
      training_(job.training()),
      loss_{ToLossKind(job.loss()), 0, ElementCount(OutputShape(graph)), job.label_smoothing()},
      operations_(Lower(graph, device, ToPrecision(training_.precision()), sparse)),
      gradient_plan_(PlanGradients(operations_)),
      host_class_weights_(ClassWeights(job)),
      class_weights_(cache, host_class_weights_.size() * sizeof(float)),
      workspace_(std::make_unique<Buffer>(cache, 0)),
      deferred_workspace_(std::make_unique<Buffer>(cache, 0)) {
  for (const Operation& operation : operations_) {
    constants_.emplace_back(cache, operation.constant.size_bytes());
    packed_.emplace_back(cache, device.PackedBytes(operation.spec));
    outputs_.emplace_back(cache, max_batch * operation.stored_count * sizeof(float));
  }
  for (const int64_t count : gradient_plan_.buffers) {
    gradients_.emplace_back(cache, max_batch * count * sizeof(float));
  }

  weights_needed_.resize(operations_.size(), graph.size());
  for (size_t i = operations_.size(); i-- > 1;) {
    const v1::Parameter* weight = operations_[i].weight;
    weights_needed_[i - 1] = weight != nullptr ? weight->offset() : weights_needed_[i];
  }

  int64_t written = 0;
  for (const v1::Parameter& parameter : graph.parameters()) {
    if (parameter.frozen()) continue;
    if (parameter.offset() > written) gaps_.emplace_back(written, parameter.offset());
    written = parameter.offset() + ElementCount(parameter.shape());
  }
  if (graph.size() > written) gaps_.emplace_back(written, graph.size());
}

std::optional<ImageTarget> Network::image_target() {
  const auto reads_features = [](const Operation& operation) {
    return operation.input == 0 || operation.other == 0;
  };
  const LayerSpec& first = operations_.front().spec;
  if (device_.is_host() || first.kind != LayerKind::kUnflatten || operations_.front().input != 0 ||
      std::ranges::count_if(operations_, reads_features) > 1) {
    return std::nullopt;
  }
  return ImageTarget{&outputs_.front(), first.output, first.precision};
}

bool Network::SwitchTo(const Buffer& weights) {
  return std::exchange(packed_version_, weights.version()) != weights.version();
}

absl::Status Network::Forward(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  const bool waits = step.overlap != nullptr && step.overlap->await_weights;
  size_t received = waits ? step.overlap->cuts.front() : SIZE_MAX;
  RETURN_IF_ERROR(Pack(step, {0, received}));
  for (size_t i = FirstOperation(step); i < plan->size(); ++i) {
    if (waits && operations_[i].has_parameters() && weights_needed_[i] > received) {
      const auto cut = std::ranges::lower_bound(step.overlap->cuts, weights_needed_[i]);
      const size_t end = cut != step.overlap->cuts.end() ? *cut : weights_needed_.back();
      RETURN_IF_ERROR(step.overlap->await_weights(end));
      RETURN_IF_ERROR(Pack(step, {std::exchange(received, end), end}));
    }
    RETURN_IF_ERROR(Forward(step, i, (*plan)[i]));
  }
  return absl::OkStatus();
}

absl::Status Network::Loss(const Step& step) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(LossUses(step)));
  LossSpec spec = loss_;
  spec.batch = step.batch;
  spec.class_weights = class_weights_.data();
  Buffer* gradient = If(step.gradient != nullptr, GradientIn(gradient_plan_.steps.back().dy));
  return device_.Loss(spec, output().data(), step.targets->data(), Address(gradient),
                      step.totals->data<PassTotals>());
}

absl::Status Network::Backward(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  RETURN_IF_ERROR(ClearGaps(*step.gradient));
  // Also after a failure, since the pins must not outlive the step's buffers.
  const absl::Cleanup unpin = [&] { AwaitDeferred().IgnoreError(); };
  // The cuts that the pass has yet to reach.
  std::span<const size_t> cuts;
  if (step.overlap != nullptr && step.overlap->on_gradient) cuts = step.overlap->cuts;
  for (size_t i = plan->size(); i-- > 0;) {
    const Operation& operation = operations_[i];
    if (operation.given) break;
    if (operation.has_backward) RETURN_IF_ERROR(Backward(step, i, (*plan)[i]));
    if (i >= FirstOperation(step)) outputs_[i].Discard();  // A step may run twice on its features.
    (*plan)[i].saved->Discard();
    for (const auto& sum : gradient_plan_.steps[i].sums) {
      RETURN_IF_ERROR(AddUp(step, sum, (*plan)[sum.value - 1]));
    }
    for (const int freed : gradient_plan_.steps[i].freed) gradients_[freed].Discard();
    if (!operation.spec.weight_gradient) continue;
    const auto reached =
        std::ranges::lower_bound(cuts, static_cast<size_t>(operation.weight->offset()));
    if (reached == cuts.end()) continue;
    RETURN_IF_ERROR(AwaitDeferred());
    RETURN_IF_ERROR(step.overlap->on_gradient(*reached));
    cuts = {cuts.begin(), reached};
  }
  return AwaitDeferred();
}

absl::Status Network::ClearGaps(Buffer& gradient) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({gradient.Write()}));
  return device_.Clear(gradient.data(), gaps_);
}

bool Network::Packs(size_t index, FlatRange range) const {
  if (packed_[index].capacity() == 0) return false;
  const size_t offset = operations_[index].weight->offset();
  return offset >= range.begin && offset < range.end;
}

absl::Status Network::Pack(const Step& step, FlatRange range) {
  const Uses uses = step.packs ? PackUses(step, range) : Uses();
  if (uses.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(uses));
  std::vector<WeightPacking> packings;
  for (size_t i = 0; i < operations_.size(); ++i) {
    if (!Packs(i, range)) continue;
    packings.push_back(
        {&operations_[i].spec, Address(step.weights, operations_[i].weight), packed_[i].data()});
  }
  return device_.PackWeights(packings);
}

absl::Status Network::AddOwnUses(const Step& step, std::vector<Use>& uses) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  for (const PlannedLayer& planned : *plan) uses.push_back(planned.saved->Scratch());
  for (size_t i = FirstOperation(step); i < outputs_.size(); ++i) {
    uses.push_back(outputs_[i].Scratch());
  }
  for (Buffer& buffer : packed_) uses.push_back(step.packs ? buffer.Write() : buffer.Read());
  for (Buffer& buffer : gradients_) uses.push_back(buffer.Scratch());
  for (Buffer& buffer : constants_) {
    if (buffer.capacity() > 0) uses.push_back(buffer.Read());
  }
  uses.push_back(class_weights_.Read());
  const auto needs = [&](auto workspace_of) {
    return std::ranges::any_of(*plan, std::bind_front(workspace_of, this));
  };
  if (needs(&Network::WorkspaceOf)) uses.push_back(workspace_->Scratch());
  if (needs(&Network::DeferredWorkspaceOf)) uses.push_back(deferred_workspace_->Scratch());
  return absl::OkStatus();
}

absl::StatusOr<size_t> Network::LargestOperation(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  size_t bytes = std::max(BufferCache::Footprint(LossUses(step)),
                          BufferCache::Footprint(PackUses(step, {0, SIZE_MAX})));
  for (size_t i = 0; i < plan->size(); ++i) {
    bytes = std::max(bytes, BufferCache::Footprint(ForwardUses(step, i, (*plan)[i])));
    if (!operations_[i].has_backward) continue;
    bytes = std::max(bytes, BufferCache::Footprint(BackwardUses(step, i, (*plan)[i])));
    for (const auto& sum : gradient_plan_.steps[i].sums) {
      bytes = std::max(bytes, BufferCache::Footprint(SumUses(step, sum)));
    }
  }
  return bytes;
}

Uses Network::PackUses(const Step& step, FlatRange range) {
  Uses uses;
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (Packs(i, range)) uses.push_back(packed_[i].Write());
  }
  if (!uses.empty()) uses.push_back(step.weights->Read());
  return uses;
}

Uses Network::ForwardUses(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  return {{ValueOf(step, operation.input), Access::kRead},
          {ValueOf(step, operation.other), Access::kRead},
          outputs_[index].Write(BytesOf(step, index + 1)),
          planned.saved->Write(),
          constants_[index].Read(),
          packed_[index].Read(),
          {If(operation.has_parameters(), step.weights), Access::kRead},
          {step.arguments, Access::kRead},
          {WorkspaceOf(planned), Access::kScratch}};
}

Uses Network::LossUses(const Step& step) {
  Buffer* gradient = If(step.gradient != nullptr, GradientIn(gradient_plan_.steps.back().dy));
  return {output().Read(),
          step.targets->Read(),
          class_weights_.Read(),
          step.totals->Update(),
          {gradient, Access::kWrite, BytesOf(step, operations_.size())}};
}

Uses Network::BackwardUses(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  const GradientPlan::Step& gradients = gradient_plan_.steps[index];
  Uses uses = {gradients_[gradients.dy].Read(),
               {GradientIn(gradients.dy2), Access::kRead},
               planned.saved->Update(),
               packed_[index].Read(),
               step.arguments->Read(),
               {WorkspaceOf(planned), Access::kScratch},
               {DeferredWorkspaceOf(planned), Access::kScratch}};
  if (BackwardReadsInputs(operation.spec)) {
    uses.push_back({ValueOf(step, operation.input), Access::kRead});
    uses.push_back({ValueOf(step, operation.other), Access::kRead});
  }
  if (BackwardReadsOutput(operation.spec)) uses.push_back(outputs_[index].Read());
  if (gradients.dx) {
    // The input of an addition may be the features, but it is as large as the output.
    const size_t like =
        operation.spec.kind == LayerKind::kAdd ? index + 1 : operation.input.value_or(0);
    uses.push_back(gradients_[*gradients.dx].Write(BytesOf(step, like)));
  }
  if (gradients.dother && operation.other) {
    uses.push_back(gradients_[*gradients.dother].Write(BytesOf(step, *operation.other)));
  }
  if (operation.has_parameters())
    uses.insert(uses.end(), {step.weights->Read(), step.gradient->Update()});
  return uses;
}

Uses Network::SumUses(const Step& step, const GradientPlan::Sum& sum) {
  Buffer& first = gradients_[sum.first];
  Buffer& second = gradients_[sum.second];
  if (sum.result == sum.first) return {first.Update(), second.Read()};
  return {first.Read(), second.Read(), gradients_[sum.result].Write(BytesOf(step, sum.value))};
}

absl::Status Network::Forward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(ForwardUses(step, index, planned)));
  return planned.layer->Forward({.x = Address(ValueOf(step, operation.input)),
                                 .other = Address(ValueOf(step, operation.other)),
                                 .y = outputs_[index].data(),
                                 .weight = operation.constant.empty()
                                               ? Address(step.weights, operation.weight)
                                               : constants_[index].data(),
                                 .packed = packed_[index].data(),
                                 .bias = Address(step.weights, operation.bias),
                                 .mean = Address(step.weights, operation.mean),
                                 .variance = Address(step.weights, operation.variance),
                                 .saved = planned.saved->data(),
                                 .workspace = Address(WorkspaceOf(planned)),
                                 .seed = Seed(step.arguments),
                                 .sparse = step.sparse});
}

absl::Status Network::Backward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  const GradientPlan::Step& gradients = gradient_plan_.steps[index];
  const bool reads_inputs = BackwardReadsInputs(operation.spec);
  if (operation.defers) RETURN_IF_ERROR(AwaitDeferred());
  ASSIGN_OR_RETURN(Pins pins, PinBesideDeferred(BackwardUses(step, index, planned)));
  if (operation.defers) deferred_.emplace(std::move(pins));
  RETURN_IF_ERROR(planned.layer->Backward(
      {.x = Address(If(reads_inputs, ValueOf(step, operation.input))),
       .other = Address(If(reads_inputs, ValueOf(step, operation.other))),
       .y = Address(If(BackwardReadsOutput(operation.spec), &outputs_[index])),
       .dy = gradients_[gradients.dy].data(),
       .dy2 = Address(GradientIn(gradients.dy2)),
       .dx = Address(GradientIn(gradients.dx)),
       .dother = Address(GradientIn(gradients.dother)),
       .weight = Address(step.weights, operation.weight),
       .packed = packed_[index].data(),
       .bias = Address(step.weights, operation.bias),
       .mean = Address(step.weights, operation.mean),
       .variance = Address(step.weights, operation.variance),
       .dweight = Address(step.gradient, operation.weight),
       .dbias = Address(step.gradient, operation.bias),
       .dmean = Address(step.gradient, operation.mean),
       .dvariance = Address(step.gradient, operation.variance),
       .saved = planned.saved->data(),
       .workspace = Address(WorkspaceOf(planned)),
       .deferred_workspace = Address(DeferredWorkspaceOf(planned)),
       .seed = Seed(step.arguments),
       .sparse = step.sparse}));
  // A layer writes the gradients of its weight and its bias together, though one may be frozen.
  for (const v1::Parameter* tensor : {operation.weight, operation.bias}) {
    if (tensor == nullptr || !tensor->frozen() || !operation.spec.weight_gradient) continue;
    RETURN_IF_ERROR(device_.AwaitWeightGradients());
    RETURN_IF_ERROR(device_.Fill(0, Address(step.gradient, tensor), ElementCount(tensor->shape())));
  }
  return absl::OkStatus();
}

absl::Status Network::AddUp(const Step& step, const GradientPlan::Sum& sum,
                            const PlannedLayer& source) {
  ASSIGN_OR_RETURN(const Pins pins, PinBesideDeferred(SumUses(step, sum)));
  const Operands o = {.x = gradients_[sum.first].data(),
                      .other = gradients_[sum.second].data(),
                      .y = gradients_[sum.result].data()};
  if (source.adder) return source.adder->Forward(o);
  return device_.Add(o.x, 1, o.other, o.y, BytesOf(step, sum.value) / sizeof(float));
}

absl::StatusOr<Pins> Network::PinBesideDeferred(const Uses& uses) {
  absl::StatusOr<Pins> pins = cache_.Pin(uses);
  if (!deferred_ || !absl::IsResourceExhausted(pins.status())) return pins;
  RETURN_IF_ERROR(AwaitDeferred());
  return cache_.Pin(uses);
}

absl::Status Network::AwaitDeferred() {
  deferred_.reset();
  return device_.AwaitWeightGradients();
}

absl::Status Network::BorrowConstants() {
  for (size_t i = 0; i < operations_.size(); ++i) {
    RETURN_IF_ERROR(constants_[i].Borrow(operations_[i].constant.data(), constants_[i].capacity()));
  }
  return class_weights_.Borrow(host_class_weights_.data(), class_weights_.capacity());
}

absl::StatusOr<const std::vector<Network::PlannedLayer>*> Network::Plan(int64_t batch) {
  if (const auto found = plans_.find(batch); found != plans_.end()) return &found->second;
  // The full batch sizes the workspace, so that a short one cannot break the budget later. If one
  // does enlarge it, later ones keep the old limit, or their algorithm would depend on which batch
  // sizes the worker has seen.
  const bool full = batch == max_batch_;
  RETURN_IF_ERROR(full ? BorrowConstants() : Plan(max_batch_).status());
  std::vector<PlannedLayer> plan;
  for (const Operation& operation : operations_) {
    LayerSpec spec = operation.spec;
    spec.batch = batch;
    if (!full) {
      spec.workspace_limit = full_batch_workspace_;
      spec.deferred_workspace_limit = full_batch_deferred_workspace_;
    }
    spec.deterministic = training_.deterministic();
    ASSIGN_OR_RETURN(std::unique_ptr<Layer> layer, spec.kind == LayerKind::kSparseLinear
                                                       ? MakeSparseLinear(device_, spec)
                                                       : device_.Plan(spec));
    Reserve(workspace_, layer->workspace_bytes(), cache_);
    Reserve(deferred_workspace_, layer->deferred_workspace_bytes(), cache_);
    auto saved = std::make_unique<Buffer>(cache_, layer->saved_bytes());
    plan.push_back({std::move(layer), std::move(saved), nullptr});
  }
  for (const GradientPlan::Step& step : gradient_plan_.steps) {
    for (const GradientPlan::Sum& sum : step.sums) {
      const Operation& source = operations_[sum.value - 1];
      if (source.plain || plan[sum.value - 1].adder) continue;
      const Dims& dims = source.spec.output;
      ASSIGN_OR_RETURN(plan[sum.value - 1].adder,
                       device_.Plan({.kind = LayerKind::kAdd,
                                     .batch = batch,
                                     .input = dims,
                                     .output = dims,
                                     .other = dims,
                                     .precision = source.spec.precision}));
    }
  }
  if (full) {
    full_batch_workspace_ = workspace_->capacity();
    full_batch_deferred_workspace_ = deferred_workspace_->capacity();
  }
  return &(plans_[batch] = std::move(plan));
}

Buffer* Network::ValueOf(const Step& step, std::optional<int> value) {
  if (!value) return nullptr;
  return *value == 0 ? step.features : &outputs_[*value - 1];
}

Buffer* Network::GradientIn(std::optional<int> buffer) {
  return buffer ? &gradients_[*buffer] : nullptr;
}

size_t Network::BytesOf(const Step& step, size_t value) const {
  return step.batch * operations_[value - 1].stored_count * sizeof(float);
}

Buffer* Network::WorkspaceOf(const PlannedLayer& planned) const {
  return If(planned.layer->workspace_bytes() > 0, workspace_.get());
}

Buffer* Network::DeferredWorkspaceOf(const PlannedLayer& planned) const {
  return If(planned.layer->deferred_workspace_bytes() > 0, deferred_workspace_.get());
}

size_t Network::FirstOperation(const Step& step) const {
  return step.features == &outputs_.front() ? 1 : 0;
}

}  // namespace accrual

#include "worker/model/network.h"

#include <algorithm>
#include <array>

#include "common/shape.h"
#include "common/status.h"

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

bool HasBackward(const Operation& operation) {
  return operation.weight || operation.spec.input_gradient;
}

Buffer* If(bool wanted, Buffer* buffer) { return wanted ? buffer : nullptr; }

float* Address(const Buffer* buffer, std::optional<size_t> offset = 0) {
  return buffer != nullptr && offset ? buffer->data() + *offset : nullptr;
}

const uint64_t* Seed(const Buffer* arguments) {
  return arguments != nullptr ? &arguments->data<StepArguments>()->seed : nullptr;
}

}  // namespace

Network::Network(const v1::Graph& graph, const v1::Job& job, int64_t max_batch, Device& device,
                 BufferCache& cache)
    : device_(device),
      cache_(cache),
      max_batch_(max_batch),
      training_(job.training()),
      loss_(ToLossKind(job.loss())),
      operations_(Lower(graph, device)),
      workspace_(std::make_unique<Buffer>(cache, 0)) {
  std::array<size_t, 2> largest = {};
  for (size_t i = 0; i < operations_.size(); ++i) {
    output_bytes_.push_back(StoredBytes(operations_[i].spec.output));
    outputs_.emplace_back(cache, max_batch * output_bytes_[i]);
    if (HasBackward(operations_[i]))
      largest[i % 2] = std::max(largest[i % 2], outputs_[i].capacity());
  }
  for (const size_t bytes : largest) output_gradients_.emplace_back(cache, bytes);

  for (int i = 0; i < graph.parameters_size(); ++i) {
    const int64_t end = graph.parameters(i).offset() + ElementCount(graph.parameters(i).shape());
    const int64_t next =
        i + 1 < graph.parameters_size() ? graph.parameters(i + 1).offset() : graph.size();
    gaps_.emplace_back(end, next - end);
  }
  // On a GPU, one launch for everything is cheaper than one for each gap.
  if (!device.is_host()) gaps_ = {{0, graph.size()}};
}

absl::Status Network::Forward(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  for (size_t i = 0; i < plan->size(); ++i) RETURN_IF_ERROR(Forward(step, i, (*plan)[i]));
  return absl::OkStatus();
}

absl::Status Network::Loss(const Step& step) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(LossUses(step)));
  Buffer* gradient = If(step.gradient != nullptr, &OutputGradientOf(operations_.size() - 1));
  return device_.Loss({loss_, step.batch, operations_.back().spec.output.count()}, output().data(),
                      step.targets->data(), Address(gradient), step.totals->data<PassTotals>());
}

absl::Status Network::Backward(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  RETURN_IF_ERROR(ClearGaps(*step.gradient));
  for (size_t i = plan->size(); i-- > 0;) {
    RETURN_IF_ERROR(Backward(step, i, (*plan)[i]));
    outputs_[i].Discard();
    OutputGradientOf(i).Discard();
    (*plan)[i].saved->Discard();
    if (!operations_[i].spec.input_gradient) break;
  }
  return absl::OkStatus();
}

absl::Status Network::ClearGaps(Buffer& gradient) {
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({gradient.Write()}));
  for (const auto& [offset, count] : gaps_) {
    RETURN_IF_ERROR(device_.Fill(0, gradient.data() + offset, count));
  }
  return absl::OkStatus();
}

absl::Status Network::AddScratch(int64_t batch, std::vector<Use>& uses) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(batch));
  for (const PlannedLayer& planned : *plan) uses.push_back(planned.saved->Scratch());
  for (Buffer& buffer : outputs_) uses.push_back(buffer.Scratch());
  for (Buffer& buffer : output_gradients_) uses.push_back(buffer.Scratch());
  if (std::ranges::any_of(*plan,
                          [&](const PlannedLayer& planned) { return WorkspaceOf(planned); })) {
    uses.push_back(workspace_->Scratch());
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> Network::LargestOperation(const Step& step) {
  ASSIGN_OR_RETURN(const auto* plan, Plan(step.batch));
  size_t bytes = BufferCache::Footprint(LossUses(step));
  for (size_t i = 0; i < plan->size(); ++i) {
    bytes = std::max(bytes, BufferCache::Footprint(ForwardUses(step, i, (*plan)[i])));
    if (!HasBackward(operations_[i])) continue;
    bytes = std::max(bytes, BufferCache::Footprint(BackwardUses(step, i, (*plan)[i])));
  }
  return bytes;
}

Uses Network::ForwardUses(const Step& step, size_t index, const PlannedLayer& planned) {
  return {InputOf(step, index)->Read(),
          outputs_[index].Write(step.batch * output_bytes_[index]),
          planned.saved->Write(),
          {If(operations_[index].weight.has_value(), step.weights), Access::kRead},
          {step.arguments, Access::kRead},
          {WorkspaceOf(planned), Access::kScratch}};
}

Uses Network::LossUses(const Step& step) {
  Buffer* gradient = If(step.gradient != nullptr, &OutputGradientOf(operations_.size() - 1));
  return {output().Read(),
          step.targets->Read(),
          step.totals->Update(),
          {gradient, Access::kWrite, step.batch * output_bytes_.back()}};
}

Uses Network::BackwardUses(const Step& step, size_t index, const PlannedLayer& planned) {
  const LayerSpec& spec = operations_[index].spec;
  Uses uses = {OutputGradientOf(index).Read(),
               planned.saved->Read(),
               step.arguments->Read(),
               {WorkspaceOf(planned), Access::kScratch}};
  if (BackwardReadsInput(spec.kind)) uses.push_back(InputOf(step, index)->Read());
  if (BackwardReadsOutput(spec.kind)) uses.push_back(outputs_[index].Read());
  if (spec.input_gradient)
    uses.push_back(OutputGradientOf(index - 1).Write(step.batch * output_bytes_[index - 1]));
  if (operations_[index].weight)
    uses.insert(uses.end(), {step.weights->Read(), step.gradient->Update()});
  return uses;
}

absl::Status Network::Forward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(ForwardUses(step, index, planned)));
  return planned.layer->Forward({.x = InputOf(step, index)->data(),
                                 .y = outputs_[index].data(),
                                 .weight = Address(step.weights, operation.weight),
                                 .bias = Address(step.weights, operation.bias),
                                 .saved = planned.saved->data(),
                                 .workspace = Address(WorkspaceOf(planned)),
                                 .seed = Seed(step.arguments)});
}

absl::Status Network::Backward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  const LayerSpec& spec = operation.spec;
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin(BackwardUses(step, index, planned)));
  return planned.layer->Backward(
      {.x = Address(If(BackwardReadsInput(spec.kind), InputOf(step, index))),
       .y = Address(If(BackwardReadsOutput(spec.kind), &outputs_[index])),
       .dy = OutputGradientOf(index).data(),
       .dx = spec.input_gradient ? OutputGradientOf(index - 1).data() : nullptr,
       .weight = Address(step.weights, operation.weight),
       .dweight = Address(step.gradient, operation.weight),
       .dbias = Address(step.gradient, operation.bias),
       .saved = planned.saved->data(),
       .workspace = Address(WorkspaceOf(planned)),
       .seed = Seed(step.arguments)});
}

absl::StatusOr<const std::vector<Network::PlannedLayer>*> Network::Plan(int64_t batch) {
  if (const auto found = plans_.find(batch); found != plans_.end()) return &found->second;
  // The full batch sizes the workspace, so that a short one cannot break the budget later.
  const bool full = batch == max_batch_;
  if (!full) RETURN_IF_ERROR(Plan(max_batch_).status());
  std::vector<PlannedLayer> plan;
  for (const Operation& operation : operations_) {
    LayerSpec spec = operation.spec;
    spec.batch = batch;
    if (!full) spec.workspace_limit = workspace_->capacity();
    spec.precision = ToPrecision(training_.precision());
    spec.deterministic = training_.deterministic();
    ASSIGN_OR_RETURN(std::unique_ptr<Layer> layer, device_.Plan(spec));
    if (layer->workspace_bytes() > workspace_->capacity()) {
      workspace_ = std::make_unique<Buffer>(cache_, layer->workspace_bytes());
    }
    auto saved = std::make_unique<Buffer>(cache_, layer->saved_bytes());
    plan.push_back({std::move(layer), std::move(saved)});
  }
  return &(plans_[batch] = std::move(plan));
}

Buffer* Network::InputOf(const Step& step, size_t index) {
  return index == 0 ? step.features : &outputs_[index - 1];
}

Buffer* Network::WorkspaceOf(const PlannedLayer& planned) const {
  return If(planned.layer->workspace_bytes() > 0, workspace_.get());
}

}  // namespace accrual

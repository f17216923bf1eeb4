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

Buffer* If(bool wanted, Buffer* buffer) { return wanted ? buffer : nullptr; }

float* Address(const Buffer* buffer, std::optional<size_t> offset = 0) {
  return buffer != nullptr && offset ? buffer->data() + *offset : nullptr;
}

const uint64_t* Seed(const Buffer* arguments) {
  return arguments != nullptr ? &arguments->data<StepArguments>()->seed : nullptr;
}

}  // namespace

Network::Network(const v1::Graph& graph, v1::Job::Loss loss, int64_t max_batch, Device& device,
                 BufferCache& cache)
    : device_(device),
      cache_(cache),
      loss_(ToLossKind(loss)),
      operations_(Lower(graph, device)),
      workspace_(std::make_unique<Buffer>(cache, 0)) {
  std::array<size_t, 2> largest = {};
  for (size_t i = 0; i < operations_.size(); ++i) {
    output_bytes_.push_back(StoredBytes(operations_[i].spec.output));
    outputs_.emplace_back(cache, max_batch * output_bytes_[i]);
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
  const size_t last = operations_.size() - 1;
  Buffer* gradient = If(step.gradient != nullptr, &OutputGradientOf(last));
  ASSIGN_OR_RETURN(const Pins pins,
                   cache_.Pin({output().Read(),
                               step.targets->Read(),
                               step.totals->Update(),
                               {gradient, Access::kWrite, step.batch * output_bytes_[last]}}));
  return device_.Loss({loss_, step.batch, operations_[last].spec.output.count()}, output().data(),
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

absl::Status Network::Forward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  Buffer* x = InputOf(step, index);
  Buffer* weights = If(operation.weight.has_value(), step.weights);
  Buffer* workspace = WorkspaceOf(planned);
  ASSIGN_OR_RETURN(const Pins pins,
                   cache_.Pin({x->Read(),
                               outputs_[index].Write(step.batch * output_bytes_[index]),
                               planned.saved->Write(),
                               {weights, Access::kRead},
                               {step.arguments, Access::kRead},
                               {workspace, Access::kScratch}}));
  return planned.layer->Forward({.x = x->data(),
                                 .y = outputs_[index].data(),
                                 .weight = Address(weights, operation.weight),
                                 .bias = Address(weights, operation.bias),
                                 .saved = planned.saved->data(),
                                 .workspace = Address(workspace),
                                 .seed = Seed(step.arguments)});
}

absl::Status Network::Backward(const Step& step, size_t index, const PlannedLayer& planned) {
  const Operation& operation = operations_[index];
  const LayerSpec& spec = operation.spec;
  Buffer* x = If(BackwardReadsInput(spec.kind), InputOf(step, index));
  Buffer* y = If(BackwardReadsOutput(spec.kind), &outputs_[index]);
  Buffer* dx = If(spec.input_gradient, &OutputGradientOf(index + 1));
  Buffer* weights = If(operation.weight.has_value(), step.weights);
  Buffer* gradient = If(operation.weight.has_value(), step.gradient);
  Buffer* workspace = WorkspaceOf(planned);
  const size_t dx_bytes = spec.input_gradient ? step.batch * output_bytes_[index - 1] : 0;
  ASSIGN_OR_RETURN(const Pins pins, cache_.Pin({OutputGradientOf(index).Read(),
                                                planned.saved->Read(),
                                                step.arguments->Read(),
                                                {x, Access::kRead},
                                                {y, Access::kRead},
                                                {dx, Access::kWrite, dx_bytes},
                                                {weights, Access::kRead},
                                                {gradient, Access::kUpdate},
                                                {workspace, Access::kScratch}}));
  return planned.layer->Backward({.x = Address(x),
                                  .y = Address(y),
                                  .dy = OutputGradientOf(index).data(),
                                  .dx = Address(dx),
                                  .weight = Address(weights, operation.weight),
                                  .dweight = Address(gradient, operation.weight),
                                  .dbias = Address(gradient, operation.bias),
                                  .saved = planned.saved->data(),
                                  .workspace = Address(workspace),
                                  .seed = Seed(step.arguments)});
}

absl::StatusOr<const std::vector<Network::PlannedLayer>*> Network::Plan(int64_t batch) {
  if (const auto found = plans_.find(batch); found != plans_.end()) return &found->second;
  std::vector<PlannedLayer> plan;
  for (const Operation& operation : operations_) {
    LayerSpec spec = operation.spec;
    spec.batch = batch;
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

#include "kernels/optimizer.h"

#include <cmath>

namespace accrual {

namespace {

float Round(double value) { return static_cast<float>(value); }

OptimizerStep ElementwiseStep(const v1::Optimizer& settings, int64_t step, double lr_factor) {
  const auto t = static_cast<double>(step);
  const bool muon = settings.type() == v1::Optimizer::MUON;
  const double lr = (muon ? settings.adamw_lr() : settings.lr()) * lr_factor;
  OptimizerStep result{.rate = Round(lr),
                       .l2 = Round(settings.weight_decay()),
                       .momentum = Round(settings.momentum()),
                       .eps = Round(settings.eps())};
  switch (settings.type()) {
    case v1::Optimizer::SGD:
      result.nesterov = settings.nesterov();
      result.momentum_gain = step == 1 ? 1 : Round(1 - settings.dampening());
      break;
    case v1::Optimizer::MUON:
      result.eps = 1e-8F;
      [[fallthrough]];
    case v1::Optimizer::ADAMW:
      result.l2 = 0;
      result.keep = Round(1 - lr * settings.weight_decay());
      [[fallthrough]];
    case v1::Optimizer::ADAM:
      result.rule = UpdateRule::kAdam;
      result.amsgrad = settings.amsgrad();
      result.rate = Round(lr / (1 - std::pow(settings.betas(0), t)));
      result.momentum = Round(settings.betas(0));
      result.momentum_gain = Round(1 - settings.betas(0));
      result.beta = Round(settings.betas(1));
      result.beta_gain = Round(1 - settings.betas(1));
      result.root_scale = Round(1 / std::sqrt(1 - std::pow(settings.betas(1), t)));
      break;
    case v1::Optimizer::ADAGRAD:
      result.rule = UpdateRule::kAdagrad;
      result.rate = Round(lr / (1 + (t - 1) * settings.lr_decay()));
      break;
    case v1::Optimizer::RMSPROP:
      result.rule = UpdateRule::kRmsprop;
      result.centered = settings.centered();
      result.beta = Round(settings.alpha());
      result.beta_gain = Round(1 - settings.alpha());
      break;
  }
  return result;
}

Segment::Role RoleOf(const v1::Parameter& parameter) {
  if (parameter.frozen()) return Segment::Role::kFrozen;
  if (parameter.kind() == v1::Parameter::WEIGHT) return Segment::Role::kTrained;
  if (parameter.kind() == v1::Parameter::WORDS) return Segment::Role::kWords;
  return parameter.kind() == v1::Parameter::MEAN ? Segment::Role::kMean : Segment::Role::kVariance;
}

}  // namespace

ModelStep MakeStep(const v1::Optimizer& settings, int64_t step, double lr_factor) {
  const double lr = settings.lr() * lr_factor;
  return {.elementwise = ElementwiseStep(settings, step, lr_factor),
          .direction = {.nesterov = settings.nesterov(),
                        .rate = -1,
                        .keep = 0,
                        .momentum = Round(settings.momentum()),
                        .momentum_gain = Round(1 - settings.momentum())},
          .descent = {.rate = Round(lr), .keep = Round(1 - lr * settings.weight_decay())}};
}

std::optional<float> InitialState(const v1::Optimizer& settings, StateKind kind) {
  const OptimizerStep step = ElementwiseStep(settings, 1, 1);
  if (kind == kFirstMoment && (step.momentum != 0 || step.rule == UpdateRule::kAdam)) return 0;
  if (kind == kSecondMoment && step.rule != UpdateRule::kSgd) {
    return static_cast<float>(settings.initial_accumulator_value());
  }
  if (kind == kMeanGradient && (step.centered || step.amsgrad)) return 0;
  return std::nullopt;
}

std::vector<Segment> MakeSegments(const v1::Optimizer& settings, const v1::Graph& graph) {
  const size_t size = graph.size();
  std::vector<Segment> segments;
  for (const v1::Parameter& parameter : graph.parameters()) {
    const Segment::Role role = RoleOf(parameter);
    const bool trained = role == Segment::Role::kTrained;
    // Biases and the scales of norms are the parameters with one dimension.
    const bool decay = trained && (settings.decay_biases_and_norms() || parameter.shape_size() > 1);
    const bool matrix =
        trained && settings.type() == v1::Optimizer::MUON && parameter.shape_size() == 2;
    const int group = trained ? parameter.group() : 0;
    if (!segments.empty()) {
      Segment& last = segments.back();
      if (last.role == role && last.decay == decay && last.group == group && last.rows == 0 &&
          !matrix) {
        continue;
      }
      last.end = parameter.offset();
    }
    segments.push_back({static_cast<size_t>(parameter.offset()), size, decay,
                        matrix ? parameter.shape(0) : 0, matrix ? parameter.shape(1) : 0, role,
                        group});
  }
  // A model may have nothing but tables.
  if (segments.empty()) segments.push_back({.end = size, .role = Segment::Role::kFrozen});
  return segments;
}

}  // namespace accrual

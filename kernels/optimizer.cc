#include "kernels/optimizer.h"

#include <cmath>

namespace accrual {

OptimizerStep MakeStep(const v1::Optimizer& settings, int64_t step, double lr_factor) {
  const auto round = [](double value) { return static_cast<float>(value); };
  const auto t = static_cast<double>(step);
  const double lr = settings.lr() * lr_factor;
  OptimizerStep result{.rate = round(lr),
                       .l2 = round(settings.weight_decay()),
                       .momentum = round(settings.momentum()),
                       .eps = round(settings.eps())};
  switch (settings.type()) {
    case v1::Optimizer::SGD:
      result.nesterov = settings.nesterov();
      result.momentum_gain = step == 1 ? 1 : round(1 - settings.dampening());
      break;
    case v1::Optimizer::ADAMW:
      result.l2 = 0;
      result.keep = round(1 - lr * settings.weight_decay());
      [[fallthrough]];
    case v1::Optimizer::ADAM:
      result.rule = UpdateRule::kAdam;
      result.rate = round(lr / (1 - std::pow(settings.betas(0), t)));
      result.momentum = round(settings.betas(0));
      result.momentum_gain = round(1 - settings.betas(0));
      result.beta = round(settings.betas(1));
      result.beta_gain = round(1 - settings.betas(1));
      result.root_scale = round(1 / std::sqrt(1 - std::pow(settings.betas(1), t)));
      break;
    case v1::Optimizer::ADAGRAD:
      result.rule = UpdateRule::kAdagrad;
      result.rate = round(lr / (1 + (t - 1) * settings.lr_decay()));
      break;
    case v1::Optimizer::RMSPROP:
      result.rule = UpdateRule::kRmsprop;
      result.centered = settings.centered();
      result.beta = round(settings.alpha());
      result.beta_gain = round(1 - settings.alpha());
      break;
  }
  return result;
}

std::optional<float> InitialState(const v1::Optimizer& settings, StateKind kind) {
  const OptimizerStep step = MakeStep(settings, 1, 1);
  if (kind == kFirstMoment && (step.momentum != 0 || step.rule == UpdateRule::kAdam)) return 0;
  if (kind == kSecondMoment && step.rule != UpdateRule::kSgd) {
    return static_cast<float>(settings.initial_accumulator_value());
  }
  if (kind == kMeanGradient && step.centered) return 0;
  return std::nullopt;
}

std::vector<Segment> MakeSegments(const v1::Optimizer& settings, const v1::Graph& graph) {
  const size_t size = graph.size();
  std::vector<Segment> segments;
  for (const v1::Parameter& parameter : graph.parameters()) {
    // Biases and the scales of norms are the parameters with one dimension.
    const bool decay = settings.decay_biases_and_norms() || parameter.shape_size() > 1;
    if (!segments.empty()) {
      if (segments.back().decay == decay) continue;
      segments.back().end = parameter.offset();
    }
    segments.push_back({static_cast<size_t>(parameter.offset()), size, decay});
  }
  return segments;
}

}  // namespace accrual

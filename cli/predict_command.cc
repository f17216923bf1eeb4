#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "cli/command.h"
#include "cli/trained_model.h"
#include "common/shape.h"
#include "common/status.h"

namespace accrual {
namespace {

struct Flags {
  ModelFlags model;
  std::filesystem::path input;
  bool probabilities = false;
  bool raw = false;
};

std::string FormatPrediction(const Flags& flags, v1::Job::Loss loss,
                             std::span<const float> outputs) {
  std::vector<float> values(outputs.begin(), outputs.end());
  if (!flags.raw && loss == v1::Job::CROSS_ENTROPY) {
    const auto best = std::ranges::max_element(outputs);
    if (!flags.probabilities) return std::to_string(best - outputs.begin());
    float sum = 0;
    for (float& value : values) sum += value = std::exp(value - *best);
    for (float& value : values) value /= sum;
  } else if (!flags.raw && loss == v1::Job::BCE_WITH_LOGITS) {
    for (float& value : values) {
      value = flags.probabilities ? 1 / (1 + std::exp(-value)) : static_cast<float>(value > 0);
    }
  }
  return fmt::format("{}", fmt::join(values, ","));
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(const TrainedModel model, LoadTrainedModel(flags.model));
  if (flags.probabilities && model.job.loss() == v1::Job::MSE) {
    return BadInput("--probabilities: a model trained with mse has none; leave it out");
  }
  ASSIGN_OR_RETURN(const Dataset dataset,
                   Dataset::Load(model.job, model.graph, flags.input, std::nullopt));
  const size_t width = ElementCount(model.graph.nodes().rbegin()->output_shape());
  return RunOverDataset(flags.model, model, dataset, [&](Replica& replica, Buffer& weights) {
    return replica.Predict(weights, [&](std::span<const float> outputs) {
      for (size_t at = 0; at < outputs.size(); at += width) {
        std::cout << FormatPrediction(flags, model.job.loss(), outputs.subspan(at, width)) << "\n";
      }
    });
  });
}

}  // namespace

Command AddPredict(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("predict", "Prints a trained model's answer for each row");
  flags->model.AddTo(*command);
  command->add_option("INPUT", flags->input, "Unscaled features, as IDX or NPY")->required();
  CLI::Option* raw = command->add_flag("--raw", flags->raw, "Prints the last layer's outputs");
  command->add_flag("--probabilities", flags->probabilities, "Prints probabilities, not classes")
      ->excludes(raw);
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual

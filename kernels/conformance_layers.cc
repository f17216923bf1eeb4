// Layers and losses.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/testing.h"
#include "kernels/conformance.h"
#include "kernels/reference.h"

namespace accrual {
namespace {

using reference::Values;
using reference::Widen;

Dims Slide(const Dims& input, int64_t channels, const Window& window) {
  const auto& [kernel, stride, padding] = window;
  return {channels, (input.height + 2L * padding.height - kernel.height) / stride.height + 1,
          (input.width + 2L * padding.width - kernel.width) / stride.width + 1};
}

std::vector<LayerSpec> Convolutions() {
  const auto conv = [](int64_t batch, Dims input, int64_t filters, Window window,
                       bool bias = true) {
    return LayerSpec{.kind = LayerKind::kConv2d,
                     .batch = batch,
                     .input = input,
                     .output = Slide(input, filters, window),
                     .window = window,
                     .bias = bias};
  };
  return {conv(3, {1, 28, 28}, 6, {{5, 5}, {1, 1}, {2, 2}}),
          conv(2, {6, 14, 14}, 16, {{5, 5}, {1, 1}, {0, 0}}),
          conv(5, {3, 11, 13}, 7, {{3, 2}, {2, 1}, {1, 0}}),
          conv(1, {17, 9, 19}, 19, {{2, 5}, {1, 3}, {0, 2}}, /*bias=*/false),
          conv(2, {32, 8, 8}, 40, {{3, 3}, {1, 1}, {1, 1}}),
          conv(7, {9, 6, 5}, 2, {{1, 1}, {1, 1}, {0, 0}}),
          conv(2, {5, 4, 4}, 10, {{4, 4}, {1, 1}, {0, 0}}),
          conv(2, {12, 1, 1}, 5, {{2, 2}, {1, 1}, {3, 3}}),
          conv(6, {2, 70, 70}, 4, {{3, 3}, {1, 1}, {1, 1}})};
}

}  // namespace

TEST_P(Conformance, Conv2d) {
  for (LayerSpec spec : Convolutions()) {
    CheckLayer(spec);
    spec.input_gradient = false;
    CheckLayer(spec);
  }
}

TEST_P(Conformance, Conv2dWithMaxPool2d) {
  int fused_count = 0;
  for (const LayerSpec& conv : Convolutions()) {
    for (const Window& pool :
         {Window{{2, 2}, {2, 2}, {}}, {{3, 3}, {2, 2}, {}}, {{1, 2}, {2, 3}, {}}}) {
      if (conv.output.height < pool.kernel.height || conv.output.width < pool.kernel.width)
        continue;
      LayerSpec spec = conv;
      spec.kind = LayerKind::kConv2dMaxPool2d;
      spec.pool = pool;
      spec.output = Slide(conv.output, conv.output.channels, pool);
      if (!device_->FusesPooling(conv, reference::Unfuse(spec)[1])) continue;
      spec.input_gradient = ++fused_count % 3 != 0;
      CheckLayer(spec);
    }
  }
  if (fused_count == 0) GTEST_SKIP() << "this device does not fuse";
}

TEST_P(Conformance, Pool2d) {
  for (const Dims& input : {Dims{1, 7, 9}, {3, 8, 8}, {6, 11, 5}, {19, 3, 3}, {16, 6, 6}}) {
    for (const Window& window : {Window{{2, 2}, {2, 2}, {0, 0}},
                                 {{3, 3}, {2, 2}, {1, 1}},
                                 {{3, 2}, {1, 3}, {0, 1}},
                                 {{3, 3}, {3, 3}, {0, 0}}}) {
      LayerSpec spec{LayerKind::kMaxPool2d, 3, input, Slide(input, input.channels, window), window};
      CheckLayer(spec);
      CheckLayer(spec, /*ties=*/true);
      spec.kind = LayerKind::kAvgPool2d;
      CheckLayer(spec);
      spec.count_include_pad = false;
      CheckLayer(spec);
    }
  }
}

TEST_P(Conformance, Linear) {
  for (const auto& [batch, in, out] :
       {std::array<int64_t, 3>{64, 400, 120}, {1, 1, 1}, {7, 33, 5}, {3, 2, 129}, {65, 17, 1}}) {
    LayerSpec spec{
        .kind = LayerKind::kLinear, .batch = batch, .input = {in}, .output = {out}, .bias = true};
    CheckLayer(spec);
    spec.bias = spec.input_gradient = false;
    CheckLayer(spec);
  }
}

TEST_P(Conformance, ReluDropoutAndFlatten) {
  for (const Dims& dims : {Dims{1}, {37}, {3, 5, 7}, {6, 4, 3}, {17, 2, 9}}) {
    CheckLayer({LayerKind::kRelu, 5, dims, dims}, /*ties=*/true);
    CheckLayer({LayerKind::kRelu, 5, dims, dims});
    CheckLayer({.kind = LayerKind::kDropout,
                .batch = 5,
                .input = dims,
                .output = dims,
                .drop_probability = 0.3,
                .random_stream = 4});
    if (device_->IsPlain(dims)) continue;
    CheckLayer({LayerKind::kFlatten, 5, dims, {dims.count()}});
    CheckLayer({LayerKind::kUnflatten, 5, {dims.count()}, dims});
  }
}

TEST_P(Conformance, DropoutPassesEverythingWhenNotTraining) {
  const std::vector<float> x = RandomFloats(100, 1);
  const auto layer = ValueOf(device_->Plan(
      {.kind = LayerKind::kDropout, .input = {100}, .output = {100}, .drop_probability = 0.5}));
  float* y = Output(100);
  ASSERT_OK(layer->Forward(
      {.x = Input(x), .y = y, .workspace = Output(FloatsFor(layer->workspace_bytes()))}));
  EXPECT_EQ(Read(y, 100), x);
}

TEST_P(Conformance, Losses) {
  for (const LossKind kind : {LossKind::kCrossEntropy, LossKind::kMse, LossKind::kBceWithLogits}) {
    for (const LossSpec& spec : {LossSpec{kind, 1, 2}, {kind, 7, 10}, {kind, 300, 3}}) {
      std::vector<float> outputs = RandomFloats(spec.batch * spec.outputs, 1);
      outputs[0] = 100;  // exp(100) overflows float32.
      std::vector<float> targets = RandomFloats(spec.batch * spec.targets(), 2);
      for (float& target : targets) {
        target = std::abs(target);
        if (kind == LossKind::kCrossEntropy)
          target = std::floor(target * static_cast<float>(spec.outputs));
      }
      float* gradients = Output(outputs.size());
      float* totals = Input(std::vector<float>(FloatsFor(sizeof(PassTotals))));
      for (float* wanted : {gradients, static_cast<float*>(nullptr)}) {
        ASSERT_OK(device_->Loss(spec, Input(outputs), Input(targets), wanted,
                                reinterpret_cast<PassTotals*>(totals)));
      }
      double loss = 0;
      std::memcpy(&loss, Read(totals, 2).data(), sizeof(loss));
      Values x = Widen(outputs);
      const Values y = Widen(targets);
      EXPECT_NEAR(loss, 2 * reference::Loss(spec, x, y), 1e-6 * loss + 1e-12);

      // By central differences, which share no formula with the kernel.
      constexpr double kStep = 1e-4;
      Values slopes;
      for (double& value : x) {
        value += kStep;
        const double above = reference::Loss(spec, x, y);
        value -= 2 * kStep;
        slopes.push_back((above - reference::Loss(spec, x, y)) /
                         (2 * kStep * static_cast<double>(spec.batch)));
        value += kStep;
      }
      EXPECT_THAT(Read(gradients, outputs.size()),
                  testing::Pointwise(testing::FloatNear(1e-5), slopes));
    }
  }
}

TEST_P(Conformance, LossesCountCorrectAnswers) {
  const auto correct = [&](const LossSpec& spec, const std::vector<float>& targets) {
    float* totals = Input(std::vector<float>(FloatsFor(sizeof(PassTotals))));
    EXPECT_OK(device_->Loss(spec, Input({1, 2, 3, -1, 4, 4}), Input(targets), nullptr,
                            reinterpret_cast<PassTotals*>(totals)));
    double count = 0;
    std::memcpy(&count, &Read(totals, 4)[2], sizeof(count));
    return count;
  };
  EXPECT_EQ(correct({LossKind::kCrossEntropy, 3, 2}, {1, 1, 0}), 2);
  EXPECT_EQ(correct({LossKind::kBceWithLogits, 3, 2}, {1, 0, 1, 0, 0, 0}), 1.5);
}

}  // namespace accrual

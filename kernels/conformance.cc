#include "kernels/conformance.h"

#include <absl/strings/str_cat.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "common/job.h"
#include "common/testing.h"
#include "kernels/muon.h"
#include "kernels/optimizer.h"
#include "kernels/reference.h"

namespace accrual {

using reference::RelativeError;
using reference::Values;
using testing::ElementsAre;

namespace {

constexpr double kTolerance = 1e-6;
constexpr uint64_t kSeed = 0x123456789abcdef0;

Values Widen(const std::vector<float>& values) { return {values.begin(), values.end()}; }
size_t FloatsFor(size_t bytes) { return (bytes + sizeof(float) - 1) / sizeof(float); }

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

void Conformance::SetUp() {
  device_ = GetParam().make();
  ASSERT_OK(device_->BindThread());
}

void Conformance::TearDown() {
  for (void* memory : allocations_) device_->Free(memory);
}

float* Conformance::Input(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  const size_t bytes = values.size() * sizeof(float);
  void* memory = allocations_.emplace_back(ValueOf(device_->Allocate(bytes)));
  EXPECT_OK(device_->Upload(values.data(), memory, bytes));
  EXPECT_OK(device_->FinishUploads());
  return static_cast<float*>(memory);
}

float* Conformance::Output(size_t count) { return Input(std::vector<float>(count, NAN)); }

std::vector<float> Conformance::Read(const float* values, size_t count) {
  std::vector<float> host(count);
  if (count > 0) {
    EXPECT_OK(device_->Download(values, host.data(), count * sizeof(float)));
  }
  return host;
}

float* Conformance::Relayout(LayerKind kind, const float* values, int64_t batch, const Dims& dims) {
  LayerSpec spec{.kind = kind, .batch = batch, .input = dims, .output = {dims.count()}};
  if (kind == LayerKind::kUnflatten) std::swap(spec.input, spec.output);
  const std::unique_ptr<Layer> layer = ValueOf(device_->Plan(spec));
  float* result = Output(batch * device_->StoredCount(spec.output));
  EXPECT_OK(layer->Forward(
      {.x = values, .y = result, .workspace = Output(FloatsFor(layer->workspace_bytes()))}));
  return result;
}

float* Conformance::InputImages(const std::vector<float>& values, int64_t batch, const Dims& dims) {
  float* plain = Input(values);
  return device_->IsPlain(dims) ? plain : Relayout(LayerKind::kUnflatten, plain, batch, dims);
}

std::vector<float> Conformance::ReadImages(const float* values, int64_t batch, const Dims& dims) {
  if (!device_->IsPlain(dims)) {
    // The next layer multiplies the padding too.
    EXPECT_THAT(Read(values, batch * device_->StoredCount(dims)),
                testing::Each(testing::Not(testing::IsNan())));
    values = Relayout(LayerKind::kFlatten, values, batch, dims);
  }
  return Read(values, batch * dims.count());
}

void Conformance::CheckLayer(LayerSpec spec, bool ties) {
  spec.precision = GetParam().precision;
  SCOPED_TRACE(absl::StrCat("kind ", static_cast<int>(spec.kind), ", batch ", spec.batch,
                            ", input ", spec.input.channels, "x", spec.input.height, "x",
                            spec.input.width, ", output ", spec.output.channels, "x",
                            spec.output.height, "x", spec.output.width));
  size_t weight_count = spec.output.channels * spec.input.channels;
  if (spec.kind == LayerKind::kConv2d || spec.kind == LayerKind::kConv2dMaxPool2d) {
    weight_count *= int64_t{spec.window.kernel.height} * spec.window.kernel.width;
  } else if (spec.kind != LayerKind::kLinear) {
    weight_count = 0;
  }
  std::vector<float> x = RandomFloats(spec.batch * spec.input.count(), 1);
  std::vector<float> dy = RandomFloats(spec.batch * spec.output.count(), 2);
  if (ties) std::ranges::transform(x, x.begin(), [](float value) { return std::round(value); });
  std::ranges::replace_if(dy, [](float value) { return std::abs(value) < 0.3; }, 0);
  const std::vector<float> weight = RandomFloats(weight_count, 3);
  const std::vector<float> bias = RandomFloats(spec.bias ? spec.output.channels : 0, 4);
  const reference::LayerResult expected =
      reference::RunLayer(spec, Widen(x), Widen(weight), Widen(bias), Widen(dy), kSeed);

  const std::unique_ptr<Layer> layer = ValueOf(device_->Plan(spec));
  auto* arguments = reinterpret_cast<StepArguments*>(Output(FloatsFor(sizeof(StepArguments))));
  ASSERT_OK(device_->Store({kSeed, {}}, arguments));
  const auto run = [&] {
    Operands o{.x = InputImages(x, spec.batch, spec.input),
               .y = Output(spec.batch * device_->StoredCount(spec.output)),
               .weight = Input(weight),
               .bias = Input(bias),
               .saved = Output(FloatsFor(layer->saved_bytes())),
               .workspace = Output(FloatsFor(layer->workspace_bytes())),
               .seed = &arguments->seed};
    EXPECT_OK(layer->Forward(o));
    std::array<std::vector<float>, 4> results = {ReadImages(o.y, spec.batch, spec.output)};
    // Backward gets no more than the network promises it.
    if (!BackwardReadsInput(spec.kind)) o.x = nullptr;
    if (!BackwardReadsOutput(spec.kind)) o.y = nullptr;
    o.bias = nullptr;
    o.workspace = Output(FloatsFor(layer->workspace_bytes()));
    o.dy = InputImages(dy, spec.batch, spec.output);
    if (spec.input_gradient) o.dx = Output(spec.batch * device_->StoredCount(spec.input));
    o.dweight = Output(weight.size());
    o.dbias = Output(bias.size());
    EXPECT_OK(layer->Backward(o));
    if (spec.input_gradient) results[1] = ReadImages(o.dx, spec.batch, spec.input);
    results[2] = Read(o.dweight, weight.size());
    results[3] = Read(o.dbias, bias.size());
    return results;
  };
  const auto results = run();
  const double tolerance = weight.empty() ? kTolerance : GetParam().product_tolerance;
  EXPECT_LT(RelativeError(results[0], expected.y), tolerance) << "y";
  EXPECT_LT(RelativeError(results[1], spec.input_gradient ? expected.dx : Values()), tolerance)
      << "dx";
  EXPECT_LT(RelativeError(results[2], expected.dweight), tolerance) << "dweight";
  EXPECT_LT(RelativeError(results[3], expected.dbias), tolerance) << "dbias";
  EXPECT_TRUE(run() == results) << "a second run gave other bits";
}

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

TEST_P(Conformance, FlatArithmeticIsExact) {
  for (const size_t count : {1, 67, 70001}) {
    const std::vector<float> a = RandomFloats(count, 1);
    const std::vector<float> b = RandomFloats(count, 2);
    float* values = Output(count);
    ASSERT_OK(device_->Fill(0.25, values, count));
    ASSERT_OK(device_->Add(values, 1, Input(a), values, count));
    ASSERT_OK(device_->Add(values, -1, Input(b), values, count));
    ASSERT_OK(device_->Scale(0.3, values, values, count, nullptr));
    std::vector<float> expected(count);
    for (size_t i = 0; i < count; ++i) expected[i] = 0.3F * (0.25F + a[i] - b[i]);
    EXPECT_EQ(Read(values, count), expected);
  }
}

TEST_P(Conformance, ScaleFlagsWhatIsNotFinite) {
  for (const float odd : {1.0F, NAN, -INFINITY, 3e38F}) {
    for (const size_t at : {0, 500, 1002}) {
      std::vector<float> values(1003, 1);
      values[at] = odd;
      float* totals = Input(std::vector<float>(FloatsFor(sizeof(PassTotals))));
      ASSERT_OK(device_->Scale(2, Input(values), Output(1003), 1003,
                               reinterpret_cast<PassTotals*>(totals)));
      EXPECT_EQ(std::bit_cast<uint32_t>(Read(totals, 6)[4]), odd == 1 ? 0U : 1U)
          << odd << " at " << at;
    }
  }
}

TEST_P(Conformance, ScaleByNorm) {
  float* small = Input({3, -4});
  ASSERT_OK(device_->ScaleByNorm(NormRule::Clip(6), small, 2));
  EXPECT_THAT(Read(small, 2), ElementsAre(3, -4));
  ASSERT_OK(device_->ScaleByNorm(NormRule::Normalize(1e-7), small, 2));
  EXPECT_THAT(Read(small, 2), ElementsAre(testing::FloatEq(0.6), testing::FloatEq(-0.8)));
  float* zeros = Input({0, 0});
  ASSERT_OK(device_->ScaleByNorm(NormRule::Normalize(1e-7), zeros, 2));
  EXPECT_THAT(Read(zeros, 2), ElementsAre(0, 0));

  const std::vector<float> values = RandomFloats(100003, 1);
  Values expected = Widen(values);
  double squares = 0;
  for (const double value : expected) squares += value * value;
  for (double& value : expected) value *= 2 / std::sqrt(squares);
  float* large = Input(values);
  ASSERT_OK(device_->ScaleByNorm(NormRule::Clip(2), large, values.size()));
  EXPECT_LT(RelativeError(Read(large, values.size()), expected), kTolerance);
}

TEST_P(Conformance, Optimizers) {
  constexpr size_t kCount = 1003;
  constexpr size_t kDecayed = 701;
  for (const char* yaml : {"{type: sgd}", "{type: sgd, momentum: 0.9, dampening: 0.2}",
                           "{type: sgd, momentum: 0.9, nesterov: true}", "{type: adam}",
                           "{type: adam, betas: [0, 0.5]}", "{type: adamw}",
                           "{type: adagrad, lr_decay: 0.1, initial_accumulator_value: 0.2}",
                           "{type: rmsprop}", "{type: rmsprop, momentum: 0.5, centered: true}"}) {
    const v1::Optimizer settings =
        ValueOf(ParseJob(kTestJob, "job",
                         {absl::StrCat("optimizer=", yaml), "optimizer.lr=0.05",
                          "optimizer.weight_decay=0.1"}))
            .job.optimizer();
    v1::Optimizer spared = settings;
    spared.set_weight_decay(0);
    Values expected = Widen(RandomFloats(kCount, 0));
    std::vector<reference::Optimizer> references;
    references.reserve(kCount);
    for (size_t i = 0; i < kCount; ++i) references.emplace_back(i < kDecayed ? settings : spared);

    UpdateOperands operands{.weights = Input(RandomFloats(kCount, 0)), .updated = Output(kCount)};
    for (const StateKind kind : {kFirstMoment, kSecondMoment, kMeanGradient}) {
      if (const auto value = InitialState(settings, kind))
        operands.state[kind] = Input(std::vector(kCount, *value));
    }
    auto* arguments = reinterpret_cast<StepArguments*>(Output(FloatsFor(sizeof(StepArguments))));
    for (int step = 1; step <= 10; ++step) {
      const std::vector<float> gradient = RandomFloats(kCount, step);
      operands.gradient = Input(gradient);
      ASSERT_OK(device_->Store({0, MakeStep(settings, step, 1)}, arguments));
      ASSERT_OK(
          device_->Update(&arguments->optimizer.elementwise, operands.Slice(0, kDecayed, true)));
      ASSERT_OK(device_->Update(&arguments->optimizer.elementwise,
                                operands.Slice(kDecayed, kCount, false)));
      operands.weights = operands.updated;
      for (size_t i = 0; i < kCount; ++i)
        expected[i] = references[i].Step(expected[i], gradient[i]);
    }
    EXPECT_LT(RelativeError(Read(operands.updated, kCount), expected), kTolerance) << yaml;
  }
}

TEST_P(Conformance, AddingFlushesDenormalsAsTheServerDoes) {
  float* values = Input({1.5e-38F, 1e-40F});
  ASSERT_OK(device_->Add(values, 1, Input({-1.4e-38F, 1.2e-38F}), values, 2));
  const std::vector<float> sums = Read(values, 2);
  // As bits, since this thread may itself be taking denormals for zeros.
  EXPECT_EQ(std::bit_cast<uint32_t>(sums[0]), 0U);
  EXPECT_EQ(std::bit_cast<uint32_t>(sums[1]), std::bit_cast<uint32_t>(1.2e-38F));
}

TEST_P(Conformance, MatrixProducts) {
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{1, 1, 1}, {7, 35, 3}, {199, 17, 261}}) {
    const std::vector<float> a = RandomFloats(m * k, 1);
    const std::vector<float> b = RandomFloats(k * n, 2);
    const std::vector<float> c = RandomFloats(m * n, 3);
    for (const int variant : {0, 1, 2, 3}) {
      const MatrixProduct product{
          m, n, k, variant % 2 == 1, variant >= 2, 0.5, variant == 0 ? 0.0F : -2};
      float* result = product.beta == 0 ? Output(m * n) : Input(c);
      ASSERT_OK(device_->Multiply(product, Input(a), Input(b), result));
      EXPECT_LT(RelativeError(Read(result, m * n),
                              reference::Multiply(product, Widen(a), Widen(b), Widen(c))),
                1e-5);
    }
    for (const bool transpose : {false, true}) {
      float* result = Output(m * m);
      ASSERT_OK(device_->MultiplySelf({m, k, transpose, 3}, Input(a), result));
      const std::vector<float> gram = Read(result, m * m);
      EXPECT_LT(RelativeError(gram, reference::Multiply({m, m, k, transpose, !transpose, 3},
                                                        Widen(a), Widen(a), Values(m * m))),
                1e-5);
      for (int64_t i = 0; i < m * m; ++i) ASSERT_EQ(gram[i], gram[i % m * m + i / m]);
    }
  }
}

TEST_P(Conformance, Muon) {
  const v1::Optimizer settings =
      ValueOf(ParseJob(kTestJob, "job", {"optimizer={type: muon, lr: 0.1}"})).job.optimizer();
  for (const auto& [rows, columns] : {std::pair<int64_t, int64_t>{5, 19}, {23, 8}, {1, 6}}) {
    const size_t count = rows * columns;
    const Segment segment{0, count, true, rows, columns};
    float* weights = Input(RandomFloats(count, 0));
    UpdateOperands operands{nullptr, weights, weights, {Input(std::vector<float>(count))}};
    auto* arguments = reinterpret_cast<StepArguments*>(Output(FloatsFor(sizeof(StepArguments))));
    Values expected = Widen(RandomFloats(count, 0));
    Values momentum(count);
    for (int step = 1; step <= 3; ++step) {
      operands.gradient = Input(RandomFloats(count, step));
      ASSERT_OK(device_->Store({0, MakeStep(settings, step, 1)}, arguments));
      const SegmentUpdate update =
          ValueOf(PrepareUpdate(*device_, settings, segment, &arguments->optimizer, operands,
                                Output(MuonWorkspace({segment}))));
      ASSERT_OK(device_->Update(update.step, update.operands));
      reference::MuonStep(settings, rows, columns, Widen(RandomFloats(count, step)), momentum,
                          expected);
    }
    EXPECT_LT(RelativeError(Read(weights, count), expected), 1e-5) << rows << " by " << columns;
  }
}

TEST_P(Conformance, Gather) {
  const float* floats = Input({1, 2, 3, 4, 5, 6, 7, 8});
  float* batch = Output(12);
  const std::array<const void*, 3> rows = {floats + 4, floats, floats + 4};
  ASSERT_OK(device_->Gather({rows, false, 4, Input({2, 0, 1, -1}), 2}, batch));
  EXPECT_THAT(Read(batch, 12), ElementsAre(10, 12, 6, 7, 2, 4, 2, 3, 10, 12, 6, 7));

  const auto* bytes = reinterpret_cast<const char*>(Input({std::bit_cast<float>(0x04ff0201)}));
  const std::array<const void*, 2> byte_rows = {bytes + 1, bytes};
  ASSERT_OK(device_->Gather({byte_rows, true, 3}, batch));
  EXPECT_THAT(Read(batch, 6), ElementsAre(2, 255, 4, 1, 2, 255));
}

TEST_P(Conformance, CopiesKeepTheirOrderWithOperations) {
  const Floats host = device_->AllocateHost(1);
  float* values = Input({1});
  float* sum = Input({0});
  ASSERT_OK(device_->Add(sum, 1, values, sum, 1));
  *host.data() = 10;
  ASSERT_OK(device_->Upload(host.data(), values, sizeof(float)));
  ASSERT_OK(device_->FinishUploads());
  ASSERT_OK(device_->Add(sum, 1, values, sum, 1));
  *host.data() = 100;
  ASSERT_OK(device_->Upload(host.data(), values, sizeof(float)));
  ASSERT_OK(device_->OrderAfterUploads());
  ASSERT_OK(device_->Add(sum, 1, values, sum, 1));
  EXPECT_THAT(Read(sum, 1), ElementsAre(111));
  ASSERT_OK(device_->FinishUploads());
}

TEST_P(Conformance, ARecordingRunsEachTime) {
  const std::unique_ptr<Recording> recording = device_->NewRecording();
  if (recording == nullptr) GTEST_SKIP() << "this device does not replay";
  float* value = Input({1});
  int calls = 0;
  for (int i = 0; i < 5; ++i) {
    ASSERT_OK(recording->Run([&] {
      ++calls;
      return device_->Scale(2, value, value, 1, nullptr);
    }));
  }
  EXPECT_THAT(Read(value, 1), ElementsAre(32));
  EXPECT_EQ(calls, 2);
}

}  // namespace accrual

#include "kernels/conformance.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>

#include "common/testing.h"
#include "kernels/reference.h"

namespace accrual {

using reference::RelativeError;
using reference::Values;
using reference::Widen;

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
  constexpr uint64_t kSeed = 0x123456789abcdef0;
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

}  // namespace accrual

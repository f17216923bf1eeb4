#include "kernels/cpu/cpu_device.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "common/base/denormals.h"
#include "common/base/status.h"
#include "kernels/cpu/conv_pool.h"
#include "kernels/cpu/layers.h"
#include "kernels/cpu/primitive.h"
#include "kernels/cpu/vector_math.h"

namespace accrual {
namespace {

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  bool is_host() const override { return true; }

  absl::StatusOr<void*> Allocate(size_t bytes) override {
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes) == 0) return memory;
    return absl::ResourceExhaustedError("out of memory");
  }
  void Free(void* memory) override { std::free(memory); }
  HostBuffer AllocateHost(size_t count) override { return HostBuffer::Allocate(count); }

  absl::Status Upload(const void* host, void* device, size_t bytes) override {
    std::memcpy(device, host, bytes);
    return absl::OkStatus();
  }
  absl::Status OrderAfterUploads() override { return absl::OkStatus(); }
  absl::Status FinishUploads() override { return absl::OkStatus(); }
  absl::Status Download(const void* device, void* host, size_t bytes) override {
    std::memcpy(host, device, bytes);
    return absl::OkStatus();
  }

  // Each core's part of it decides how threads share a batch norm.
  static std::string SharedCache() {
    return absl::StrCat(" (", sysconf(_SC_LEVEL3_CACHE_SIZE) >> 10, "K L3, ",
                        sysconf(_SC_NPROCESSORS_CONF), " processors)");
  }

  // oneDNN cuts its sums to fit the caches, so their sizes belong to the description.
  std::string Describe() const override {
    const dnnl_version_t& version = *dnnl_version();
    return absl::StrCat(
        "cpu ", absl::StripPrefix(dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa()), "cpu_isa_"), " (",
        sysconf(_SC_LEVEL1_DCACHE_SIZE) >> 10, "K L1, ", sysconf(_SC_LEVEL2_CACHE_SIZE) >> 10,
        "K L2), oneDNN ", version.major, ".", version.minor, ".", version.patch, ", ", threads_,
        threads_ == 1 ? " thread" : " threads" + SharedCache());
  }

  absl::Status BindThread() override {
    FlushDenormals();  // OpenMP's threads inherit it.
    omp_set_dynamic(0);
    omp_set_num_threads(threads_);
    return absl::OkStatus();
  }

  bool IsPlain(const Dims& dims, Precision) const override {
    return ImageLayout(dims) == dnnl::memory::format_tag::nchw;
  }
  int64_t StoredCount(const Dims& dims, Precision) const override {
    return static_cast<int64_t>(DescribeImages(1, dims).get_size() / sizeof(float));
  }

  // The fused backward pass runs on one thread.
  bool FusesPooling(const LayerSpec& conv, const LayerSpec& pool) const override {
    return threads_ == 1 && SuitsConvPool(conv, pool);
  }
  absl::StatusOr<std::unique_ptr<Layer>> Plan(const LayerSpec& spec) override {
    return PlanCpuLayer(context_, spec);
  }

  std::unique_ptr<Recording> NewRecording() override { return nullptr; }

  absl::Status Gather(const Gathering& gathering, float* batch) override {
    const int64_t channel_width = gathering.width / gathering.channels;
    for (const void* row : gathering.rows) {
      for (int64_t i = 0; i < gathering.width; ++i) {
        *batch++ = GatheredValue(row, gathering.bytes, i, gathering.scalings, i / channel_width);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Loss(const LossSpec& spec, const float* outputs, const float* targets,
                    float* gradients, PassTotals* totals) override {
    double weight_sum = 0;
    for (int64_t row = 0; row < spec.batch; ++row) weight_sum += ExampleWeight(spec, row, targets);
    for (int64_t row = 0; row < spec.batch; ++row) {
      const LossTotals example = ExampleLoss(spec, row, outputs, targets, weight_sum, gradients);
      totals->loss.loss += example.loss;
      totals->loss.correct += example.correct;
    }
    return absl::OkStatus();
  }

  absl::Status Store(const StepArguments& value, StepArguments* destination) override {
    *destination = value;
    return absl::OkStatus();
  }

  absl::Status Fill(float value, float* values, size_t count) override {
    std::fill_n(values, count, value);
    return absl::OkStatus();
  }

  absl::Status Clear(float* values, std::span<const FlatRange> ranges) override {
    for (const auto [begin, end] : ranges) std::fill(values + begin, values + end, 0);
    return absl::OkStatus();
  }

  absl::Status Add(const float* a, float b_scale, const float* b, float* result,
                   size_t count) override {
    AddFloats(a, b_scale, b, result, count);
    return absl::OkStatus();
  }

  absl::Status Scale(float scale, const float* values, float* result, size_t count,
                     PassTotals* totals) override {
    if (!ScaleFloats(scale, values, result, count) && totals != nullptr) totals->non_finite = 1;
    return absl::OkStatus();
  }

  absl::Status ScaleByNorm(const NormRule& rule, float* values, size_t count) override {
    float factor = 1;
    RETURN_IF_ERROR(NormFactor(rule, values, count, &factor));
    return Scale(factor, values, values, count, nullptr);
  }

  absl::Status NormFactor(const NormRule& rule, const float* values, size_t count,
                          float* factor) override {
    *factor = static_cast<float>(rule.FactorFor(L2Norm(values, count)));
    return absl::OkStatus();
  }

  absl::Status UpdateRanges(const OptimizerStep* step, const UpdateOperands& operands,
                            std::span<const UpdateRange> ranges, GradientSum sum) override {
    using enum UpdateRange::Action;
    for (const auto& [begin, end, action] : ranges) {
      // In blocks, so that the step finds the gradient in the cache.
      for (size_t i = begin; i < end; i += kBlockElements) {
        const UpdateOperands block =
            operands.Slice(i, std::min(i + kBlockElements, end), action == kStep);
        if (sum.values != nullptr && sum.empty) {
          ScaleFloats(1, block.gradient, sum.values + i, block.count);
        } else if (sum.values != nullptr) {
          AddFloats(sum.values + i, 1, block.gradient, sum.values + i, block.count);
        }
        if (action == kSubtract) {
          AddFloats(block.weights, -1, block.gradient, block.updated, block.count);
        } else if (action != kNone) {
          UpdateWeights(*step, block);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status Multiply(const MatrixProduct& product, const float* a, const float* b,
                        float* c) override {
    MultiplyMatrices(product, a, b, c);
    return absl::OkStatus();
  }

  absl::Status MultiplySelf(const SelfProduct& product, const float* a, float* c) override {
    MultiplyBySelf(product, a, c);
    return absl::OkStatus();
  }

 private:
  int threads_;
  DnnContext context_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace accrual

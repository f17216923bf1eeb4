#include "kernels/cuda/cuda_device.h"

#include <spdlog/spdlog.h>

#include <vector>

#include "kernels/cuda/filter_kernels.h"
#include "kernels/cuda/flat_kernels.h"
#include "kernels/cuda/format.h"
#include "kernels/cuda/layers.h"
#include "kernels/cuda/layout_kernels.h"
#include "kernels/cuda/loss_kernels.h"
#include "kernels/cuda/pool_kernels.h"

namespace accrual::cuda {
namespace {

// Replays operations as a CUDA graph, which costs one launch instead of dozens. Each
// interruption ends one graph and begins the next.
class GraphRecording : public Recording {
 public:
  explicit GraphRecording(const Context& context) : context_(context) {}

  absl::Status Run(absl::FunctionRef<absl::Status()> operations) override {
    // Not at the first run, where the libraries load kernels and allocate, which a capture forbids.
    if (++runs_ == 2) {
      if (const absl::Status status = Capture(operations); !status.ok()) {
        spdlog::warn("a step runs without a CUDA graph: {}", status.message());
        parts_.clear();
      }
    }
    if (parts_.empty()) return operations();
    for (const Part& part : parts_) {
      RETURN_IF_CUDA_ERROR(cudaGraphLaunch(part.graph.get(), context_.compute()));
      if (part.then) RETURN_IF_ERROR(part.then());
    }
    return absl::OkStatus();
  }

  absl::Status Interrupt(const std::function<absl::Status()>& action) override {
    if (!capturing_) return action();
    RETURN_IF_ERROR(EndPart());
    parts_.back().then = action;
    return BeginPart();
  }

 private:
  struct Part {
    // Destroying one that is still running is safe: CUDA frees it afterwards.
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
    std::function<absl::Status()> then;
  };

  absl::Status Capture(absl::FunctionRef<absl::Status()> operations) {
    RETURN_IF_ERROR(BeginPart());
    absl::Status status = operations();
    // Also after a failure, or the stream would stay in capture.
    if (capturing_) status.Update(EndPart());
    return status;
  }

  absl::Status BeginPart() {
    // Thread-local, so that other lanes may allocate meanwhile.
    RETURN_IF_CUDA_ERROR(
        cudaStreamBeginCapture(context_.compute(), cudaStreamCaptureModeThreadLocal));
    capturing_ = true;
    return absl::OkStatus();
  }

  absl::Status EndPart() {
    capturing_ = false;
    Owned<cudaGraph_t, cudaGraphDestroy> captured;
    RETURN_IF_CUDA_ERROR(cudaStreamEndCapture(context_.compute(), Into(captured)));
    return CUDA_STATUS(cudaGraphInstantiate(Into(parts_.emplace_back().graph), captured.get(), 0));
  }

  const Context& context_;
  int64_t runs_ = 0;
  bool capturing_ = false;
  std::vector<Part> parts_;  // All or none.
};

class CudaDevice : public Device {
 public:
  CudaDevice(std::unique_ptr<Context> context, std::unique_ptr<Blas> blas, std::string description,
             std::shared_ptr<PinnedMemory> pinned, AllocationLock& allocations)
      : context_(std::move(context)),
        blas_(std::move(blas)),
        description_(std::move(description)),
        pinned_(std::move(pinned)),
        allocations_(allocations) {}

  const Context& context() const { return *context_; }

  bool is_host() const override { return false; }

  absl::StatusOr<void*> Allocate(size_t bytes) override {
    void* memory = nullptr;
    const auto exclusive = allocations_.ForAllocation();
    RETURN_IF_CUDA_ERROR(cudaMalloc(&memory, bytes));
    return memory;
  }

  void Free(void* memory) override {
    WarnIfFailed(context_->FinishAll());  // cudaFree may wait, but does not promise to.
    const auto exclusive = allocations_.ForAllocation();
    WarnIfFailed(CUDA_STATUS(cudaFree(memory)));
  }

  HostBuffer AllocateHost(size_t count) override {
    return pinned_->Allocate(context_->index(), count);
  }

  std::shared_ptr<char> PinHost(std::shared_ptr<char> pages, size_t bytes, bool writable,
                                int /*descriptor*/) override {
    return pinned_->Register(context_->index(), std::move(pages), bytes, writable);
  }

  absl::Status Upload(const void* host, void* device, size_t bytes) override {
    RETURN_IF_ERROR(context_->Order(stream(), context_->uploads()));
    return UploadMore(host, device, bytes);
  }

  absl::Status UploadMore(const void* host, void* device, size_t bytes) override {
    return CUDA_STATUS(
        cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, context_->uploads()));
  }

  absl::Status OrderAfterUploads() override {
    return context_->Order(context_->uploads(), stream());
  }

  absl::Status FinishUploads() override { return context_->Finish(context_->uploads()); }

  absl::Status Download(const void* device, void* host, size_t bytes) override {
    RETURN_IF_ERROR(StartDownload(device, host, bytes));
    return FinishDownloads();
  }

  absl::Status StartDownload(const void* device, void* host, size_t bytes) override {
    RETURN_IF_ERROR(context_->Order(stream(), context_->downloads()));
    return CUDA_STATUS(
        cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, context_->downloads()));
  }

  absl::Status FinishDownloads() override { return context_->Finish(context_->downloads()); }

  std::string Describe() const override { return description_; }

  absl::Status BindThread() override { return CUDA_STATUS(cudaSetDevice(context_->index())); }

  bool IsPlain(const Dims& dims, Precision precision) const override {
    const ImageFormat format(1, dims, Supported(precision));
    return !format.narrow && format.pixels() == 1 && format.padded_channels() == dims.channels;
  }

  int64_t StoredCount(const Dims& dims, Precision precision) const override {
    return static_cast<int64_t>(ImageFormat(1, dims, Supported(precision)).bytes() / sizeof(float));
  }

  bool FusesPooling(const LayerSpec&, const LayerSpec& pool) const override {
    return IsSmallMaxPool(pool);
  }

  // Padding may come only at the end of a concatenation.
  bool KeepsLayout(const LayerSpec& spec) const override {
    return spec.kind != LayerKind::kConcatChannels ||
           InputOf(Supported(spec)).padded_channels() == spec.input.channels;
  }

  absl::StatusOr<std::unique_ptr<Layer>> Plan(const LayerSpec& spec) override {
    return PlanLayer(*context_, *blas_, Supported(spec));
  }

  size_t PackedBytes(const LayerSpec& spec) const override {
    if (!IsProduct(spec.kind)) return 0;
    const FilterFormat format(Supported(spec));
    return format.is_plain() ? 0 : format.bytes();
  }

  absl::Status PackWeights(std::span<const WeightPacking> packings) override {
    std::vector<FilterPacking> filters;
    for (const auto& [spec, weight, packed] : packings) {
      filters.push_back({FilterFormat(Supported(*spec)), weight, packed});
    }
    return CUDA_RUN(*context_, LaunchPackFilters(stream(), filters));
  }

  bool DefersWeightGradient(const LayerSpec& spec) const override {
    return IsProduct(spec.kind) && spec.weight_gradient;
  }

  absl::Status AwaitWeightGradients() override { return context_->Join(); }

  std::unique_ptr<Recording> NewRecording() override {
    return context_->sync_kernels() ? nullptr : std::make_unique<GraphRecording>(*context_);
  }

  absl::Status Pace() override { return context_->Pace(); }

  absl::Status Gather(const Gathering& gathering, float* batch) override {
    Gathering supported = gathering;
    supported.precision = Supported(gathering.precision);
    return CUDA_RUN(*context_, LaunchGather(stream(), supported, batch));
  }

  absl::Status Loss(const LossSpec& spec, const float* outputs, const float* targets,
                    float* gradients, PassTotals* totals) override {
    return CUDA_RUN(*context_, LaunchLoss(stream(), spec, outputs, targets, gradients, totals,
                                          context_->scratch()));
  }

  absl::Status Store(const StepArguments& value, StepArguments* destination) override {
    return CUDA_RUN(*context_, LaunchStore(stream(), value, destination));
  }

  absl::Status Fill(float value, float* values, size_t count) override {
    const FlatRange all = {0, count};
    return CUDA_RUN(*context_, LaunchFill(stream(), value, values, {&all, 1}));
  }

  absl::Status Clear(float* values, std::span<const FlatRange> ranges) override {
    return CUDA_RUN(*context_, LaunchFill(stream(), 0, values, ranges));
  }

  absl::Status Add(const float* a, float b_scale, const float* b, float* result,
                   size_t count) override {
    return CUDA_RUN(*context_, LaunchAdd(stream(), a, b_scale, b, result, count));
  }

  absl::Status Scale(float scale, const float* values, float* result, size_t count,
                     PassTotals* totals) override {
    return CUDA_RUN(*context_,
                    LaunchScale(stream(), scale, nullptr, values, result, count, totals));
  }

  absl::Status ScaleByNorm(const NormRule& rule, float* values, size_t count) override {
    float* factor = &context_->scratch()->factor;
    RETURN_IF_ERROR(NormFactor(rule, values, count, factor));
    return CUDA_RUN(*context_, LaunchScale(stream(), 1, factor, values, values, count, nullptr));
  }

  absl::Status NormFactor(const NormRule& rule, const float* values, size_t count,
                          float* factor) override {
    return CUDA_RUN(*context_,
                    LaunchNormFactor(stream(), rule, values, count, factor, context_->scratch()));
  }

  absl::Status UpdateRanges(const OptimizerStep* step, const UpdateOperands& operands,
                            std::span<const UpdateRange> ranges, GradientSum sum) override {
    return CUDA_RUN(*context_, LaunchUpdate(stream(), step, operands, ranges, sum));
  }

  absl::Status Multiply(const MatrixProduct& product, const float* a, const float* b,
                        float* c) override {
    const int64_t a_row = product.transpose_a ? product.m : product.k;
    const int64_t b_row = product.transpose_b ? product.k : product.n;
    return blas_->Multiply(context_->main(), {product, {a_row, b_row, product.n}}, a, b, c);
  }

  absl::Status MultiplySelf(const SelfProduct& product, const float* a, float* c) override {
    return blas_->MultiplySelf(product, a, c);
  }

 private:
  cudaStream_t stream() const { return context_->compute(); }
  // GPUs before Ampere have neither tf32 nor bf16, and use float32 instead.
  Precision Supported(Precision precision) const {
    return context_->properties().major < 8 ? Precision::kFp32 : precision;
  }

  LayerSpec Supported(LayerSpec spec) const {
    spec.precision = Supported(spec.precision);
    return spec;
  }

  const std::unique_ptr<Context> context_;
  const std::unique_ptr<Blas> blas_;
  const std::string description_;
  const std::shared_ptr<PinnedMemory> pinned_;
  AllocationLock& allocations_;
};

}  // namespace

std::unique_ptr<Device> MakeCudaDevice(std::unique_ptr<Context> context, std::unique_ptr<Blas> blas,
                                       std::string description,
                                       std::shared_ptr<PinnedMemory> pinned,
                                       AllocationLock& allocations) {
  return std::make_unique<CudaDevice>(std::move(context), std::move(blas), std::move(description),
                                      std::move(pinned), allocations);
}

const Context& ContextOf(const Device& device) {
  return static_cast<const CudaDevice&>(device).context();
}

}  // namespace accrual::cuda

#include "cli/flags/device_flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/host.h"
#include "common/base/size.h"
#include "common/base/status.h"
#include "common/store/object_url.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/gpu_platform.h"

namespace accrual {
namespace {

absl::StatusOr<CacheOptions> ParseCacheOptions(const DeviceFlags& flags) {
  CacheOptions options{.budget = std::nullopt, .eager_free = flags.eager_free};
  if (flags.eviction == "lfu") options.eviction = Eviction::kLfu;
  if (flags.eviction == "min_evict") options.eviction = Eviction::kMinEvict;
  if (!flags.device_memory.empty()) {
    ASSIGN_OR_RETURN(options.budget, ParseSize("--device-memory", flags.device_memory));
  }
  return options;
}

// Empty unless GPUs are named.
absl::StatusOr<std::vector<int>> ParseGpuList(std::string_view device) {
  std::vector<int> gpus;
  if (device == "auto" || device == "cpu" || device == "cuda") return gpus;
  absl::Status error =
      BadInput("--device ", device, ": write auto, cpu, cuda, or different GPUs as in cuda:0,1");
  if (!absl::ConsumePrefix(&device, "cuda:")) return error;
  for (const std::string_view item : absl::StrSplit(device, ',')) {
    int index = 0;
    if (!absl::SimpleAtoi(item, &index) || index < 0 || std::ranges::count(gpus, index) > 0)
      return error;
    gpus.push_back(index);
  }
  return gpus;
}

// GPUs go to workers round-robin. Every GPU of an explicit list is used; otherwise each worker gets
// one.
absl::StatusOr<std::vector<int>> ChooseGpus(std::vector<int> named, int present,
                                            const HardwareShare& share) {
  const bool several = !named.empty() && !share.one_gpu;
  if (named.empty()) {
    named.resize(present);
    std::iota(named.begin(), named.end(), 0);
  }
  if (const int last = std::ranges::max(named); last >= present) {
    return absl::NotFoundError(
        absl::StrCat("there is no GPU ", last, ", only ", present, " from 0"));
  }
  std::vector<int> chosen;
  for (size_t i = share.index % named.size(); i < named.size() && (several || chosen.empty());
       i += share.of) {
    chosen.push_back(named[i]);
  }
  return chosen;
}

absl::StatusOr<Hardware> OpenGpus(const DeviceFlags& flags, const std::vector<int>& named,
                                  const HardwareShare& share, const CacheOptions& cache) {
  Hardware hardware;
  ASSIGN_OR_RETURN(hardware.platform, LoadGpuPlatform(DefaultGpuPlugin()));
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> present, hardware.platform->List());
  ASSIGN_OR_RETURN(std::vector<int> gpus,
                   ChooseGpus(named, static_cast<int>(present.size()), share));
  const size_t lanes = share.lanes.value_or(gpus.size());
  size_t free_bytes = SIZE_MAX;
  for (size_t lane = 0; lane < lanes; ++lane) {
    const int index = gpus[lane % gpus.size()];
    ASSIGN_OR_RETURN(OpenedGpu gpu, Annotate(hardware.platform->Open(index, flags.sync_kernels),
                                             absl::StrCat("GPU ", index)));
    hardware.devices.push_back(std::move(gpu.device));
    free_bytes = std::min(free_bytes, gpu.free_bytes);
  }

  const size_t candidates = named.empty() ? present.size() : named.size();
  const size_t workers_on_a_gpu = (share.of + candidates - 1) / candidates;
  const size_t lanes_on_a_gpu = (lanes + gpus.size() - 1) / gpus.size();
  hardware.overlap = !flags.no_overlap;
  hardware.cache = cache;
  hardware.cache.budget =
      cache.budget.value_or(free_bytes / 10 * 9 / workers_on_a_gpu) / lanes_on_a_gpu;
  hardware.team = lanes_on_a_gpu == 1;  // NCCL takes one rank on a GPU.
  if (hardware.team && lanes > 1) {
    ASSIGN_OR_RETURN(
        hardware.collective,
        hardware.platform->Connect(hardware.devices,
                                   {std::chrono::seconds(flags.nccl_timeout), share.on_failure}));
  }
  return hardware;
}

Hardware OpenCpu(const DeviceFlags& flags, const HardwareShare& share, const CacheOptions& cache) {
  const int all = UsableCpus() / flags.threads;
  const int own = all / share.of + (share.index < all % share.of ? 1 : 0);
  Hardware hardware;
  hardware.overlap = !flags.no_overlap;
  hardware.cache = cache;
  hardware.devices.resize(share.lanes.value_or(std::max(1, own)));
  for (std::unique_ptr<Device>& device : hardware.devices) device = MakeCpuDevice(flags.threads);
  return hardware;
}

}  // namespace

void DeviceFlags::AddTo(CLI::App& app) {
  app.add_option("--device", device, "auto, cpu, cuda, or a list of GPUs as in cuda:0,1")
      ->capture_default_str();
  app.add_option("--threads", threads, "CPU threads for each assignment; part of the result's bits")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_option("--device-memory", device_memory,
                 "For each GPU, as in 512M or 6G (default: 90% of what is free)")
      ->type_name("SIZE");
  app.add_option("--eviction", eviction, "Which buffer leaves a full device")
      ->check(CLI::IsMember({"lru", "lfu", "min_evict"}))
      ->capture_default_str();
  app.add_flag("--eager-free", eager_free,
               "Returns freed device memory at once instead of pooling it");
  app.add_flag("--sync-kernels", sync_kernels,
               "Waits after every GPU kernel, and names one that fails");
  app.add_flag("--no-overlap", no_overlap, "Moves weights and gradients only between steps");
  app.add_option("--nccl-timeout", nccl_timeout, "How long a transfer between GPUs may take")
      ->type_name("SECONDS")
      ->check(CLI::PositiveNumber.description(""))
      ->capture_default_str();
}

std::vector<std::string> DeviceFlags::ToArguments() const {
  std::vector<std::string> arguments = {"--device=" + device, absl::StrCat("--threads=", threads),
                                        "--eviction=" + eviction,
                                        absl::StrCat("--nccl-timeout=", nccl_timeout)};
  if (!device_memory.empty()) arguments.push_back("--device-memory=" + device_memory);
  if (eager_free) arguments.emplace_back("--eager-free");
  if (sync_kernels) arguments.emplace_back("--sync-kernels");
  if (no_overlap) arguments.emplace_back("--no-overlap");
  return arguments;
}

void AddTransportFlag(CLI::App& app, std::string& transport) {
  app.add_option("--transport", transport, "auto passes tensors through shared memory on one host")
      ->check(CLI::IsMember({"auto", "grpc"}))
      ->capture_default_str();
}

void AddDataRootFlag(CLI::App& app, std::optional<std::filesystem::path>& root) {
  app.add_option("--data-root", root,
                 "Where relative data paths start (default: the job's data.root)")
      ->check(
          [](const std::string& path) { return std::string(RefuseCredentials(path).message()); })
      ->type_name("DIR");
}

absl::StatusOr<Hardware> OpenHardware(const DeviceFlags& flags, const HardwareShare& share) {
  ASSIGN_OR_RETURN(const std::vector<int> named, ParseGpuList(flags.device));
  ASSIGN_OR_RETURN(const CacheOptions cache, ParseCacheOptions(flags));
  if (flags.device != "cpu") {
    absl::StatusOr<Hardware> hardware = OpenGpus(flags, named, share, cache);
    if (hardware.ok()) return hardware;
    const absl::Status& status = hardware.status();
    if (flags.device != "auto") return BadInput("--device ", flags.device, ": ", status.message());
    if (!absl::IsNotFound(status) && !absl::IsUnimplemented(status)) {
      return BadInput("this machine's GPU cannot be used: ", status.message(),
                      ". To use the CPU instead, pass --device cpu");
    }
    if (share.index == 0) {
      spdlog::log(absl::IsNotFound(status) ? spdlog::level::info : spdlog::level::warn,
                  "using the CPU, because {}", status.message());
    }
  }
  return OpenCpu(flags, share, cache);
}

}  // namespace accrual

#include "cli/device_flags.h"

#include <algorithm>

#include "common/host.h"
#include "common/status.h"
#include "kernels/cpu/cpu_device.h"

namespace accrual {

void DeviceFlags::AddTo(CLI::App& app) {
  app.add_option("--device", device, "auto or cpu")->capture_default_str();
  app.add_option("--threads", threads, "Threads for each assignment; part of the result's bits")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
}

std::vector<std::string> DeviceFlags::ToArguments() const {
  return {"--device=" + device, absl::StrCat("--threads=", threads)};
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(const DeviceFlags& flags,
                                                                 std::optional<int> lanes) {
  if (flags.device != "auto" && flags.device != "cpu") {
    return BadInput("--device ", flags.device, ": this build has no such device; use cpu");
  }
  std::vector<std::unique_ptr<Device>> devices(
      lanes.value_or(std::max(1, UsableCpus() / flags.threads)));
  for (std::unique_ptr<Device>& device : devices) device = MakeCpuDevice(flags.threads);
  return devices;
}

void AddDataRootFlag(CLI::App& app, std::optional<std::filesystem::path>& root) {
  app.add_option("--data-root", root, "Where relative data paths start (default: the job's folder)")
      ->type_name("DIR");
}

}  // namespace accrual

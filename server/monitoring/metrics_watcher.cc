#include "server/monitoring/metrics_watcher.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "server/monitoring/line.h"
#include "server/monitoring/page.h"
#include "server/output/run_folder.h"

namespace accrual {

MetricsWatcher::MetricsWatcher(Disk& disk)
    : disk_(disk), thread_([this] {
        for (Batch batch; !(batch = batches_.Pop().value_or(Batch())).lines.empty();)
          Process(batch);
      }) {}

void MetricsWatcher::Finish() {
  batches_.Push({});
  if (thread_.joinable()) thread_.join();
}

void MetricsWatcher::SetJob(std::string name, std::string description) {
  const std::lock_guard lock(mutex_);
  name_ = std::move(name);
  description_ = std::move(description);
}

void MetricsWatcher::Add(std::string lines, bool anew) {
  if (!lines.empty()) batches_.Push({std::move(lines), anew});
}

History::Latest MetricsWatcher::latest() const {
  const std::lock_guard lock(mutex_);
  return history_.latest();
}

nlohmann::ordered_json MetricsWatcher::PageData() const {
  const std::lock_guard lock(mutex_);
  return {{"title", name_},
          {"subtitle", description_},
          {"runs", nlohmann::ordered_json::array({history_.ToJson()})}};
}

void MetricsWatcher::Process(const Batch& batch) {
  History fresh;  // Built separately, so that no page shows a partial history.
  if (batch.anew || !tensorboard_) tensorboard_.emplace(disk_);
  TensorBoardFile& tensorboard = *tensorboard_;
  bool ended = false;
  ForEachLine(batch.lines, [&](const Line& line) {
    tensorboard.Add(line);
    ended = line.Text("event") == "end";
    const std::lock_guard lock(mutex_);
    (batch.anew ? fresh : history_).Add(line);
  });
  if (batch.anew) {
    const std::lock_guard lock(mutex_);
    history_ = std::move(fresh);
  }
  tensorboard.Flush();
  if (ended) WriteReport();
}

void MetricsWatcher::WriteReport() {
  if (HoldsOwnReport(disk_)) {
    return spdlog::warn(
        "{} is your own file, so no report is written; `accrual compare --html` writes one "
        "elsewhere",
        Printable(disk_.PathOf(kReportFile)));
  }
  const absl::Status status = disk_.Write(kReportFile, {RenderPage(PageData())});
  if (!status.ok()) spdlog::warn("{}", Printable(status.message()));
}

}  // namespace accrual

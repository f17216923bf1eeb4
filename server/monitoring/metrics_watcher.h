#pragma once

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <thread>

#include "common/base/blocking_queue.h"
#include "common/base/disk.h"
#include "server/monitoring/history.h"
#include "server/monitoring/tensorboard.h"

namespace accrual {

// Follows the lines of metrics.jsonl on a thread of its own, so that watching never holds up a
// round. It keeps the history, and writes TensorBoard's events and, at the end, report.html.
class MetricsWatcher {
 public:
  // `disk` must outlive it, and is not touched before the first lines come.
  explicit MetricsWatcher(Disk& disk);
  ~MetricsWatcher() { Finish(); }

  // Waits until its files are written. It ignores any later lines.
  void Finish();

  void SetJob(std::string name, std::string description);
  // As a MetricsLog calls it. Never blocks.
  void Add(std::string lines, bool anew);

  History::Latest latest() const;
  // What RenderPage takes.
  nlohmann::ordered_json PageData() const;

 private:
  struct Batch {
    std::string lines;  // Empty in the last.
    bool anew = false;
  };

  void Process(const Batch& batch);
  void WriteReport();

  Disk& disk_;
  std::optional<TensorBoardFile> tensorboard_;
  mutable std::mutex mutex_;  // Guards the next three.
  std::string name_;
  std::string description_;
  History history_;
  BlockingQueue<Batch> batches_;
  std::jthread thread_;
};

}  // namespace accrual

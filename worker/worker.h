#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "client/trainer.h"
#include "common/store/input_files.h"
#include "worker/executor.h"

namespace accrual {

// Trains a job's own model on the job's data files.
class Worker : public Trainer {
 public:
  // `hardware` must outlive it.
  explicit Worker(const Hardware& hardware, std::optional<std::filesystem::path> data_root = {})
      : hardware_(hardware), data_root_(std::move(data_root)) {}
  // Reading ahead must not hold up the end while a store is down.
  ~Worker() override { files_.remote().GiveUp(); }

  absl::StatusOr<v1::Ready> Prepare(const v1::Welcome& welcome) override;
  const v1::Graph& graph(const v1::Welcome&) const override { return workload_->graph; }
  std::unique_ptr<LeaseRunner> Start(LeaseRunner::Callbacks callbacks) override;
  HostAllocator& allocator() const override { return *hardware_.devices.front(); }

 private:
  // Whether the data that it holds is what it would load for this.
  bool Suits(const v1::Welcome& welcome) const;

  const Hardware& hardware_;
  const std::optional<std::filesystem::path> data_root_;
  InputFiles files_;  // The workload's.
  std::unique_ptr<const Workload> workload_;
  v1::Ready ready_;
  bool was_told_encodings_ = false;
};

}  // namespace accrual

#pragma once

#include <optional>

#include "common/base/memory_disk.h"

namespace accrual::simulation {

// One process's way to a disk that others may share. As in a real store, the next term locks it
// out.
class ServerDisk : public Disk {
 public:
  // `disk` must outlive it.
  explicit ServerDisk(MemoryDisk& disk) : disk_(disk) {}

  std::string PathOf(std::string_view name) const override { return disk_.PathOf(name); }
  bool Has(std::string_view name) const override { return disk_.Has(name); }
  absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const override {
    return disk_.List(folder);
  }
  absl::StatusOr<Bytes> Read(std::string_view name) const override { return disk_.Read(name); }
  absl::StatusOr<std::string> Get(std::string_view name) const override { return disk_.Get(name); }
  absl::Status Sync(std::string_view name) override { return disk_.Sync(name); }
  absl::Status Put(std::string_view name, std::string_view text) override {
    return disk_.Put(name, text);
  }

  absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) override {
    return locked_out() ? LockedOut(*this) : disk_.Write(name, parts);
  }
  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override {
    return locked_out() ? LockedOut(*this) : disk_.WriteEnd(name, offset, text);
  }
  absl::Status Rename(std::string_view from, std::string_view to) override {
    return locked_out() ? LockedOut(*this) : disk_.Rename(from, to);
  }
  absl::Status Remove(std::string_view name) override {
    return locked_out() ? LockedOut(*this) : disk_.Remove(name);
  }

  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override {
    absl::Status status = disk_.BeginTerm(shard, term, text);
    if (status.ok()) next_term_ = TermFile(shard, term + 1);
    return status;
  }

  bool locked_out() const { return next_term_ && disk_.Has(*next_term_); }

 private:
  MemoryDisk& disk_;
  std::optional<std::string> next_term_;
};

}  // namespace accrual::simulation

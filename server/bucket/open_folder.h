// Opens a run's folder, which is local or in a bucket.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>

#include "common/base/disk.h"
#include "server/bucket/bucket_disk.h"

namespace accrual {

bool IsBucket(const std::filesystem::path& path);

// It sends nothing yet. If the path or the store's settings are bad, that is the disk's failure.
std::unique_ptr<Disk> OpenFolder(const std::filesystem::path& path, const BucketOptions& options);

// The same, to read only `name`, which is a model's file or a folder of tables, and the model's
// tables. The rest of `path` may be a whole bucket, and is not listed.
std::unique_ptr<Disk> OpenForModel(const std::filesystem::path& path, const std::string& name,
                                   const BucketOptions& options);

// A server's output folder, whose path may change until the disk is first used.
class OutputFolder final : public Disk {
 public:
  OutputFolder(std::shared_ptr<const std::filesystem::path> path, BucketOptions options)
      : path_(std::move(path)), options_(std::move(options)) {}

  // Null for a local folder.
  BucketDisk* bucket() const { return dynamic_cast<BucketDisk*>(&disk()); }

  std::string PathOf(std::string_view name) const override { return disk().PathOf(name); }
  bool Has(std::string_view name) const override { return disk().Has(name); }
  absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const override {
    return disk().List(folder);
  }
  absl::StatusOr<Bytes> Read(std::string_view name) const override { return disk().Read(name); }
  absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) override {
    return disk().Write(name, parts);
  }
  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override {
    return disk().WriteEnd(name, offset, text);
  }
  absl::Status Sync(std::string_view name) override { return disk().Sync(name); }
  absl::Status Rename(std::string_view from, std::string_view to) override {
    return disk().Rename(from, to);
  }
  absl::Status Remove(std::string_view name) override { return disk().Remove(name); }
  bool remote() const override { return disk().remote(); }
  void WhenStored(std::function<void(absl::Status)> then) override {
    disk().WhenStored(std::move(then));
  }
  absl::Status Refresh() const override { return disk().Refresh(); }
  absl::Status failure() const override { return disk().failure(); }
  absl::StatusOr<Bytes> ReadHead(std::string_view name) const override {
    return disk().ReadHead(name);
  }
  bool HasHeadAtHand(std::string_view name) const override { return disk().HasHeadAtHand(name); }
  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override {
    return disk().BeginTerm(shard, term, text);
  }
  absl::Status Put(std::string_view name, std::string_view text) override {
    return disk().Put(name, text);
  }
  absl::StatusOr<std::string> Get(std::string_view name) const override { return disk().Get(name); }

 private:
  Disk& disk() const;

  const std::shared_ptr<const std::filesystem::path> path_;
  const BucketOptions options_;
  mutable std::once_flag opened_;
  mutable std::unique_ptr<Disk> disk_;
};

}  // namespace accrual

#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/base/disk.h"
#include "server/bucket/bucket_options.h"
#include "server/bucket/remote_folder.h"
#include "server/bucket/staging.h"
#include "server/bucket/upload_queue.h"
#include "server/checkpoint/file.h"

namespace accrual {

// A run's folder in a bucket. No change waits for the store. Neither does reading what this disk
// has written or read at the folder's top since the last Refresh.
//
// WriteEnd's files are uploaded whole: a checkpoint's rows ahead of the next checkpoint that
// follows their Sync, and any other every few seconds and ahead of every Write.
class BucketDisk final : public Disk {
 public:
  // `url` has no slash at its end. If `stores` is an error, that is the disk's failure. It sees
  // only the files whose names begin with one of `starts`.
  BucketDisk(std::string url, absl::StatusOr<RemoteFolder::Stores> stores, std::string prefix,
             const BucketOptions& options, std::vector<std::string> starts = {""});

  std::string PathOf(std::string_view name) const override;
  bool Has(std::string_view name) const override;
  absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const override;
  absl::StatusOr<Bytes> Read(std::string_view name) const override;

  absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) override;
  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override;
  absl::Status Sync(std::string_view name) override;
  // A folder's own files, such as an index, appear after those of its folders, and go before them.
  absl::Status Rename(std::string_view from, std::string_view to) override;
  absl::Status Remove(std::string_view name) override;

  bool remote() const override { return true; }
  void WhenStored(std::function<void(absl::Status)> then) override;
  absl::Status Refresh() const override;
  absl::Status failure() const override;
  absl::StatusOr<Bytes> ReadHead(std::string_view name) const override;
  bool HasHeadAtHand(std::string_view name) const override;

  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override;
  absl::Status Put(std::string_view name, std::string_view text) override;
  absl::StatusOr<std::string> Get(std::string_view name) const override;

  // Whether a write of it has yet to reach the store. Like KeepLocally, it works after a failure.
  bool IsUploading(std::string_view name) const;
  // Ends the uploads, and moves what is left of them to a folder that stays. Returns that.
  absl::StatusOr<std::filesystem::path> KeepLocally();
  // Where that would be.
  absl::StatusOr<std::filesystem::path> KeptPath();
  // Uploads what an earlier process has kept, unless another has held the shard since, or the URL
  // now has another run. Fails with kUnavailable if it stays kept. To be called after BeginTerm,
  // and before any other change.
  absl::Status UploadKept();

 private:
  using Time = std::chrono::steady_clock::time_point;

  struct File {
    std::optional<ObjectInfo> listed = {};  // Unless this disk has changed it.
    // This disk's own content. It lives while it waits to be uploaded, or is `held`.
    std::weak_ptr<StagedFile> staged = {};
    std::shared_ptr<StagedFile> held = nullptr;
    size_t size = 0;
    std::optional<Bytes> downloaded = {};
    std::optional<Bytes> head = {};
    // These are for WriteEnd.
    bool grows = false;
    bool unqueued = false;
    bool synced = false;
    Time queued_at = {};
  };
  using Files = std::map<std::string, File, std::less<>>;
  using Lock = std::unique_lock<std::mutex>;

  // Locks, once the files are listed.
  absl::StatusOr<Lock> View() const;
  absl::StatusOr<Lock> ViewToChange() const;
  absl::Status Relist() const;  // Needs `listing_mutex_`.
  absl::Status Fail(const absl::Status& reason) const;
  absl::StatusOr<Bytes> Fetch(std::string_view name, bool only_head) const;
  absl::Status Missing(std::string_view name) const;
  void OnTick();

  // The rest needs the lock.
  std::vector<std::string> NamesUnder(std::string_view folder) const;
  void Set(const std::string& name, File file);
  void Erase(const std::string& name);
  void CopyFile(const std::string& from, const std::string& to);
  void QueueLogs(bool only_due) const;
  void QueueRows(const CheckpointName& checkpoint);

  const std::string url_;
  const std::vector<std::string> starts_;
  mutable Staging staging_;
  mutable RemoteFolder remote_;
  mutable std::mutex listing_mutex_;  // Comes before `mutex_`.
  mutable std::mutex mutex_;          // Guards the next four. It comes before the queue's.
  mutable absl::Status failure_;
  mutable bool listed_ = false;
  mutable Files files_;
  // While a listing is on its way: the names for which it is out of date.
  mutable std::optional<std::set<std::string>> changed_;
  mutable UploadQueue queue_;  // Last, since its thread uses the others.
};

}  // namespace accrual

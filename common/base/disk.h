#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"

namespace accrual {

inline constexpr std::string_view kTermsFolder = "terms";

// "terms/SHARD/term.TERM".
std::string TermFile(int shard, int64_t term);

// The files under one folder, by relative name. Threads may share it.
class Disk {
 public:
  virtual ~Disk() = default;

  // For messages.
  virtual std::string PathOf(std::string_view name) const = 0;

  virtual bool Has(std::string_view name) const = 0;
  // The names within `folder`; none if it does not exist.
  virtual absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const = 0;
  virtual absl::StatusOr<Bytes> Read(std::string_view name) const = 0;

  // Both create the file's folders. This one is atomic, like WriteFile.
  virtual absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) = 0;
  // Replaces the file's end, from `offset` on. Not synced, and on failure it ends at `offset`.
  virtual absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) = 0;
  // Makes what WriteEnd has written survive a power loss.
  virtual absl::Status Sync(std::string_view name) = 0;
  virtual absl::Status Rename(std::string_view from, std::string_view to) = 0;
  // A file, or a folder that is empty. One that does not exist is no failure.
  virtual absl::Status Remove(std::string_view name) = 0;

  // The next six matter for a bucket. There, a change returns once it is on a local disk, and is
  // uploaded later, in order. Has and List answer from one listing and the disk's own changes.

  virtual bool remote() const { return false; }
  // Calls `then` once all changes so far would outlast this machine, or with the reason for giving
  // up on that. A remote disk calls it on another thread, where it must not use the disk.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a remote disk keeps it.
  virtual void WhenStored(std::function<void(absl::Status)> then) { then(absl::OkStatus()); }
  // Waits until all changes are stored, and then sees those of other processes.
  virtual absl::Status Refresh() const { return absl::OkStatus(); }
  // Why the store could not be read. From then on Has means nothing, and all changes, Read and List
  // fail with this, so that nobody acts on a file that only seemed to be missing.
  virtual absl::Status failure() const { return absl::OkStatus(); }
  // Of a checkpoint's file. It may leave out what follows the manifest.
  virtual absl::StatusOr<Bytes> ReadHead(std::string_view name) const { return Read(name); }
  // Whether that would not wait for the store.
  virtual bool HasHeadAtHand(std::string_view /*name*/) const { return true; }

  // The rest is for the small files by which servers settle who holds a shard. Each call goes to
  // the store itself, past any cache or queue, and fails within seconds if that is down.

  // Creates the TermFile. Fails with kAlreadyExists if that is there with another text. Once this
  // has succeeded, any other Disk that began an earlier term of the shard can change no file, not
  // even by a call that it is frozen in. Only WriteEnd may still reach a file, until that is next
  // replaced by Write.
  virtual absl::Status BeginTerm(int shard, int64_t term, std::string_view text) = 0;
  // Atomic, but need not survive a power loss.
  virtual absl::Status Put(std::string_view name, std::string_view text) = 0;
  // kNotFound only if the file does not exist.
  virtual absl::StatusOr<std::string> Get(std::string_view name) const = 0;
};

// Waits for Disk::WhenStored.
absl::Status AwaitStored(Disk& disk);

// How a change fails after another Disk has begun a later term.
absl::Status LockedOut(const Disk& disk);

std::unique_ptr<Disk> OpenDisk(std::filesystem::path folder);
// The folder may change until the disk is first used.
std::unique_ptr<Disk> OpenDisk(std::shared_ptr<const std::filesystem::path> folder);

}  // namespace accrual

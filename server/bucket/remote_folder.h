#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/store/object_store.h"
#include "server/bucket/change.h"

namespace accrual {

// The objects under one prefix, by their names from there. Each call waits for the store. Threads
// may share it.
//
// Once it has begun a term, each change shows only when a multipart upload is completed, and it
// looks for the next term's file just before that. The next holder creates its file, and then
// aborts the shard's open uploads. So one of the two always stops a change, wherever this one is
// frozen. A removal cannot be aborted. It therefore first empties the object in that way, and then
// deletes only that version. An empty object with such a name counts as absent.
class RemoteFolder {
 public:
  // Clients of one bucket.
  struct Stores {
    std::shared_ptr<ObjectStore> bulk;   // Makes one attempt.
    std::shared_ptr<ObjectStore> brief;  // Gives up within seconds.
  };
  using Objects = std::map<std::string, ObjectInfo>;

  // `prefix` is empty or ends in a slash. A request is repeated for `patience`. After one has
  // failed so, none is repeated until the store is back.
  RemoteFolder(Stores stores, std::string prefix, std::chrono::milliseconds patience);

  // No request is repeated any more.
  void Stop() { stopped_ = true; }

  // Those whose names begin with any of `starts`.
  absl::StatusOr<Objects> List(const std::vector<std::string>& starts);
  // Both fail with kNotFound only if there is no such file. `known` spares a request.
  absl::StatusOr<Bytes> Read(std::string_view name, std::optional<ObjectInfo> known,
                             Staging& staging);
  // As Disk::ReadHead.
  absl::StatusOr<Bytes> ReadHead(std::string_view name, std::optional<ObjectInfo> known);
  // Fails with kAborted once another holder has begun a later term.
  absl::Status Make(const Change& change);

  // As Disk has them. They fail within seconds.
  absl::Status BeginTerm(int shard, int64_t term, std::string_view text);
  absl::Status Put(std::string_view name, std::string_view text);
  absl::StatusOr<std::string> Get(std::string_view name);

  // The first and the latest of those that it has begun.
  struct Terms {
    int shard = 0;
    int64_t first = 0;
    int64_t last = 0;
    std::string last_text;
  };
  std::optional<Terms> terms() const;
  // Empty if nobody has begun that term.
  absl::StatusOr<std::optional<std::string>> TextOfTerm(int shard, int64_t term);

 private:
  using Reading = absl::FunctionRef<absl::StatusOr<Bytes>(const ObjectInfo&)>;
  using PartSender = absl::FunctionRef<absl::StatusOr<std::string>(const Upload&, int number,
                                                                   uint64_t offset, uint64_t size)>;

  std::string KeyOf(std::string_view name) const;
  absl::Status Repeat(absl::FunctionRef<absl::Status()> request);
  template <typename Request>
  auto Ask(Request request) -> decltype(request());

  absl::StatusOr<ObjectInfo> Find(std::string_view name);
  absl::StatusOr<Bytes> ReadOneVersion(std::string_view name, std::optional<ObjectInfo> known,
                                       Reading read);
  absl::StatusOr<Bytes> ReadStart(const ObjectInfo& object, size_t size);
  absl::Status Commit(std::string_view name, uint64_t size, PartSender send);
  absl::Status Write(std::string_view name, std::string_view bytes);
  absl::Status Copy(std::string_view from, std::string_view to);
  absl::Status Delete(std::string_view name);
  absl::Status DeleteAnyVersion(const std::string& key);
  absl::Status CheckTerm();
  absl::Status AbortUploadsOf(int shard);

  const Stores stores_;
  const std::string prefix_;
  const std::chrono::milliseconds patience_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> given_up_ = false;
  std::atomic<bool> warned_ = false;
  mutable std::mutex mutex_;  // Guards the next two.
  std::optional<Terms> terms_;
  // The texts of later terms that it has tried to begin, and may have begun without knowing.
  std::multimap<int64_t, std::string> claims_;
};

}  // namespace accrual

#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace accrual {

// TMPDIR, or else /tmp.
std::filesystem::path TemporaryFolder();

// Copies of objects in a folder of bounded size, which the processes of a host share. Threads may
// share it too.
//
// It evicts only entries that no process has mapped, and that none has used since this cache was
// made. Training visits its rows in random order, so replacing one of the job's entries by another
// would gain nothing, and data that does not fit simply stays out.
//
// An entry is one file, which is whole once it is read-only. Whoever fills or maps it holds a
// shared lock on it. No process waits long for another, since that may be frozen.
class ObjectCache {
 public:
  struct Options {
    // From ACCRUAL_OBJECT_CACHE and ACCRUAL_OBJECT_CACHE_SIZE.
    static absl::StatusOr<Options> FromEnvironment();

    std::filesystem::path folder;
    // By default, half of the room on the folder's disk, up to 32 GiB.
    std::optional<uint64_t> most_bytes = {};
    // A process that fills an entry loses it once it has written nothing for this long.
    std::chrono::seconds silence{60};
    // For a name that any user may take, and so could change the data.
    bool must_be_own = false;
  };
  // Writes all of an entry's bytes. The path is for messages.
  using Fill = absl::FunctionRef<absl::Status(const FileDescriptor&, const std::filesystem::path&)>;

  explicit ObjectCache(Options options);

  // The entry of `size` bytes, filled first if it is new; nothing if there is no room for it. `id`
  // must stand for the content. If another process is filling the entry, this waits.
  absl::StatusOr<std::optional<Bytes>> Map(std::string_view id, uint64_t size, Fill fill);

 private:
  struct Admission {
    FileDescriptor file;  // Valid if the entry is the caller's to fill.
    bool is_taken = false;
  };
  struct Victim {
    std::filesystem::file_time_type used;
    std::string name;
  };

  absl::StatusOr<Admission> Admit(const std::filesystem::path& path, uint64_t size);
  // These need both the mutex and the ledger's lock.
  absl::Status Survey(uint64_t& used);
  bool MakeRoom(uint64_t size, uint64_t& used);

  const Options options_;
  const std::filesystem::file_time_type made_;
  std::mutex mutex_;  // Guards the rest.
  // A file with the sum of the entries' sizes. Its lock covers their creation and removal.
  FileDescriptor ledger_;
  bool ledger_is_stuck_ = false;
  std::optional<uint64_t> limit_;  // Set by Survey.
  std::vector<Victim> victims_;    // The least recently used come last.
};

}  // namespace accrual

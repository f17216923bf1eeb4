#include "server/bucket/open_folder.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/store/bucket.h"
#include "common/store/object_url.h"
#include "server/output/table_files.h"

namespace accrual {
namespace {

absl::StatusOr<RemoteFolder::Stores> Connect(std::string_view bucket, double timeout_seconds) {
  Patience once = Patience::Long();
  once.total = {};
  once.silence = std::clamp(std::chrono::seconds(static_cast<int64_t>(timeout_seconds)),
                            Patience::Brief().silence, once.silence);
  RemoteFolder::Stores stores;
  ASSIGN_OR_RETURN(stores.bulk, OpenBucket(bucket, once));
  ASSIGN_OR_RETURN(stores.brief, OpenBucket(bucket, Patience::Brief()));
  return stores;
}

std::unique_ptr<Disk> Open(const std::filesystem::path& path, const BucketOptions& options,
                           std::vector<std::string> starts) {
  if (!IsBucket(path)) return OpenDisk(path);
  const absl::StatusOr<ObjectUrl> url = ParseObjectUrl(path.native());
  // Without the path, which may hold credentials.
  if (!url.ok())
    return std::make_unique<BucketDisk>(std::string(kObjectScheme), url.status(), "", options);
  const std::string key = absl::StrJoin(absl::StrSplit(url->key, '/', absl::SkipEmpty()), "/");
  return std::make_unique<BucketDisk>(
      absl::StrCat(kObjectScheme, url->bucket, key.empty() ? "" : "/", key),
      Connect(url->bucket, options.timeout_seconds), key.empty() ? "" : key + "/", options,
      std::move(starts));
}

}  // namespace

bool IsBucket(const std::filesystem::path& path) { return IsObjectUrl(path.native()); }

std::unique_ptr<Disk> OpenFolder(const std::filesystem::path& path, const BucketOptions& options) {
  return Open(path, options, {""});
}

std::unique_ptr<Disk> OpenForModel(const std::filesystem::path& path, const std::string& name,
                                   const BucketOptions& options) {
  return Open(path, options, {name, TablesFolderOf(name) + "/"});
}

Disk& OutputFolder::disk() const {
  std::call_once(opened_, [&] { disk_ = OpenFolder(*path_, options_); });
  return *disk_;
}

}  // namespace accrual

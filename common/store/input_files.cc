#include "common/store/input_files.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <chrono>

#include "common/base/status.h"

namespace accrual {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<std::string>;

constexpr std::string_view kSpecial = "*?[\\";
constexpr std::chrono::seconds kShortWait(5);

absl::StatusOr<Paths> GlobDisk(const std::string& pattern) {
  glob_t found{};
  const absl::Cleanup release = [&] { globfree(&found); };
  const auto is_fatal = [](const char*, int code) -> int {
    return code != ENOENT && code != ENOTDIR;
  };
  const int result = glob(pattern.c_str(), GLOB_NOSORT, is_fatal, &found);
  if (result == GLOB_NOMATCH) return Paths();
  if (result != 0) return BadInput(FileError(pattern, "list its folders").message());
  return Paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
}

// One folder at a time, so that it lists only what a part of the pattern can match.
absl::StatusOr<Paths> GlobBucket(const std::string& pattern, RemoteFiles& files) {
  RETURN_IF_ERROR(ParseObjectUrl(pattern).status());
  const size_t slash = pattern.rfind('/', pattern.find_first_of(kSpecial));
  const Paths steps = absl::StrSplit(pattern.substr(slash + 1), '/');
  Paths found = {pattern.substr(0, slash)};
  for (const std::string& step : steps) {
    if (step.empty()) continue;
    const std::string start = step.substr(0, step.find_first_of(kSpecial));
    for (const std::string& folder : std::exchange(found, {})) {
      ASSIGN_OR_RETURN(const Paths names, files.Names(folder, start));
      for (const std::string& name : names) {
        const std::string url = absl::StrCat(folder, "/", name);
        const bool fits = &step == &steps.back() || files.IsFolder(url);
        if (fits && fnmatch(step.c_str(), name.c_str(), FNM_PERIOD) == 0) found.push_back(url);
      }
    }
  }
  // As glob(3) does, which decides their order.
  for (std::string& url : found) url += steps.back().empty() ? "/" : "";
  return found;
}

}  // namespace

InputFiles::InputFiles() : InputFiles({Patience{kShortWait, kShortWait, nullptr}}) {}

InputFiles::InputFiles(RemoteFiles::Options options)
    : remote_(std::make_shared<RemoteFiles>(std::move(options))) {}

absl::StatusOr<Bytes> InputFiles::Map(const fs::path& path) const {
  return IsObjectUrl(path.native()) ? remote_->Map(path) : MapFile(path);
}

bool InputFiles::IsFolder(const fs::path& path) const {
  std::error_code ignored;
  return IsObjectUrl(path.native()) ? remote_->IsFolder(path) : fs::is_directory(path, ignored);
}

absl::StatusOr<Paths> InputFiles::Names(const fs::path& folder) const {
  if (IsObjectUrl(folder.native())) return remote_->Names(folder);
  Paths names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return BadInput(folder.string(), ": cannot list it: ", error.message());
  std::ranges::sort(names);
  return names;
}

bool InputFiles::IsEmptyFile(const fs::path& path) const {
  std::error_code ignored;
  if (!IsObjectUrl(path.native())) return fs::file_size(path, ignored) == 0;
  const absl::StatusOr<ObjectInfo> object = remote_->Version(path);
  return object.ok() && object->size == 0;
}

absl::StatusOr<Paths> InputFiles::Glob(const std::string& pattern) const {
  ASSIGN_OR_RETURN(Paths found,
                   IsObjectUrl(pattern) ? GlobBucket(pattern, *remote_) : GlobDisk(pattern));
  std::ranges::sort(found);
  return found;
}

}  // namespace accrual

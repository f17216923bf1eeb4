#include "data/image/image_folder.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "common/base/files.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/thread_pool.h"
#include "data/image/image.h"
#include "data/labels.h"

namespace accrual {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 16;
constexpr size_t kEndBytes = 4096;

bool HasImageName(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".jpg" || extension == ".jpeg" || extension == ".jpe" ||
         extension == ".jfif" || extension == ".png";
}

// What operating systems and notebooks leave behind.
bool IsSystemFile(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "Thumbs.db" ||
         name == "desktop.ini" || name == "lost+found";
}

class ImageLister {
 public:
  explicit ImageLister(Reading& reading) : reading_(reading), labels_(reading) {
    images_.files = reading.files;
  }

  absl::Status Add(const fs::path& path) {
    if (reading_.files.IsFolder(path)) return AddFolder(path, "", 0);
    std::error_code ignored;
    return AddFile(path, fs::absolute(path, ignored).lexically_normal().parent_path().filename());
  }

  absl::StatusOr<Part> Finish(const std::string& name) && {
    if (images_.paths.empty()) {
      return BadInput(name, ": has no JPEG or PNG images",
                      reading_.labelled() ? " in a folder for each class" : "",
                      "; for other files, use a pattern such as FOLDER/*.csv");
    }
    if (skipped_ > 0) {
      WarnOfData(name, ": ", skipped_, " file(s) are left out, as they are not JPEG or PNG images",
                 reading_.labelled() ? " in a class's folder" : "", ", such as ", first_skipped_);
    }
    if (HashesAll()) {
      ASSIGN_OR_RETURN(
          images_.fingerprint,
          FingerprintImages(images_.paths, FingerprintCache::OfUser(), reading_.files));
    }
    if (reading_.old_rules()) images_.orientation = Orientation::kJpegExif;
    Part part{std::move(images_)};
    if (reading_.labelled()) {
      ASSIGN_OR_RETURN(part.labels, Annotate(std::move(labels_).Finish(), name));
    }
    return part;
  }

 private:
  absl::Status AddFolder(const fs::path& folder, const std::string& label, int depth) {
    if (depth > kMaxDepth) {
      return BadInput(folder.string(), ": lies over 16 folders deep; remove any link that loops");
    }
    ASSIGN_OR_RETURN(std::vector<std::string> names, reading_.files.Names(folder));
    std::erase_if(names, IsSystemFile);
    for (const std::string& name : names) {
      const fs::path path = folder / name;
      RETURN_IF_ERROR(reading_.files.IsFolder(path)
                          ? AddFolder(path, depth == 0 ? name : label, depth + 1)
                          : AddFile(path, label));
    }
    return absl::OkStatus();
  }

  absl::Status AddFile(const fs::path& path, const std::string& label) {
    if (!HasImageName(path) || (reading_.labelled() && label.empty())) {
      if (skipped_ == 0) first_skipped_ = path;
      ++skipped_;
      return absl::OkStatus();
    }
    // Without a run, the ends are only checked early, which is not worth a request each.
    if (reading_.for_run ? !HashesAll() : !IsObjectUrl(path.native()))
      RETURN_IF_ERROR(HashEnds(path));
    images_.paths.push_back(path);
    if (!reading_.labelled()) return absl::OkStatus();
    return Annotate(labels_.Add(label, std::nullopt), path.string());
  }

  bool HashesAll() const { return reading_.for_run && !reading_.old_rules(); }

  // Under the old rules, the ends are all that the fingerprint covers.
  absl::Status HashEnds(const fs::path& path) {
    ASSIGN_OR_RETURN(const Bytes file, reading_.files.Map(path));
    const std::string_view bytes = file.view;
    RETURN_IF_ERROR(Annotate(CheckImageEnds(bytes), path.string()));
    const size_t count = std::min(bytes.size(), kEndBytes);
    uint64_t& sum = images_.fingerprint;
    sum = XXH3_64bits_withSeed(&bytes.front(), count, sum + bytes.size());
    sum = XXH3_64bits_withSeed(&bytes[bytes.size() - count], count, sum);
    return absl::OkStatus();
  }

  Reading& reading_;
  LabelCollector labels_;
  ImageFiles images_;
  int64_t skipped_ = 0;
  std::string first_skipped_;
};

std::string Hex(uint64_t value) { return absl::StrCat(absl::Hex(value, absl::kZeroPad16)); }

// The hash of all files' hashes, or the error of the first file that has one.
absl::StatusOr<uint64_t> HashEach(
    const std::vector<std::string>& paths,
    absl::FunctionRef<absl::StatusOr<uint64_t>(const std::string&)> hash) {
  std::vector<uint64_t> hashes(paths.size());
  std::mutex mutex;  // Guards `failure`, and writes to `failed`.
  std::atomic<size_t> failed = paths.size();
  absl::Status failure;
  // More threads than cores, since they mostly wait for a disk or a store.
  const int least = std::ranges::any_of(paths, IsObjectUrl) ? 32 : 8;
  ThreadPool(std::clamp(2 * UsableCpus(), least, 32)).Run(paths.size(), [&](size_t i) {
    if (i > failed) return;
    const absl::StatusOr<uint64_t> result = hash(paths[i]);
    hashes[i] = result.value_or(0);
    if (result.ok()) return;
    const std::lock_guard lock(mutex);
    if (i < failed) std::tie(failed, failure) = std::pair(i, result.status());
  });
  RETURN_IF_ERROR(failure);
  return XXH3_64bits(hashes.data(), hashes.size() * sizeof(uint64_t));
}

absl::StatusOr<uint64_t> HashContent(const InputFiles& files, const std::string& path) {
  ASSIGN_OR_RETURN(const Bytes file, files.Map(path));
  RETURN_IF_ERROR(Annotate(CheckImageEnds(file.view), path));
  return XXH3_64bits(file.view.data(), file.view.size());
}

}  // namespace

bool NamesImages(const DataFile& file) { return HasImageName(file.path) || file.is_folder(); }

absl::StatusOr<Part> ListImages(const std::vector<DataFile>& files, Reading& reading) {
  const std::string name = files.front().name();
  const Shape input = reading.input();
  if (input.size() != 3 || (input[0] != 1 && input[0] != 3)) {
    return BadInput(name, ": images need a model.input of [1 or 3, height, width], not ",
                    FormatShape(input), "; for other files, use a pattern such as FOLDER/*.csv");
  }
  if (reading.labelled() && reading.classes() == 0) {
    return BadInput(name, ": an image's label is its folder; use `loss: cross_entropy`");
  }
  ImageLister lister(reading);
  for (const DataFile& file : files) RETURN_IF_ERROR(lister.Add(file.path));
  return std::move(lister).Finish(name);
}

FingerprintCache FingerprintCache::OfUser() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  if (cache != nullptr && *cache == '/') return {absl::StrCat(cache, "/accrual/fingerprints")};
  if (home != nullptr && *home == '/') return {absl::StrCat(home, "/.cache/accrual/fingerprints")};
  return {};
}

absl::StatusOr<uint64_t> FingerprintImages(const std::vector<std::string>& paths,
                                           const FingerprintCache& cache, const InputFiles& files) {
  using std::chrono::system_clock;
  const time_t latest = system_clock::to_time_t(system_clock::now() - cache.least_age);
  std::atomic<int64_t> bytes = 0;
  std::atomic<bool> settled = true;
  // It includes ctime, which unlike mtime no program can set back.
  const auto stamp = [&](const std::string& path) -> absl::StatusOr<uint64_t> {
    if (IsObjectUrl(path)) {
      ASSIGN_OR_RETURN(const ObjectInfo object, files.remote().Version(path));
      bytes += static_cast<int64_t>(object.size);
      const std::string text = absl::StrCat(path, " ", object.size, " ", object.etag);
      return XXH3_64bits(text.data(), text.size());
    }
    struct stat file{};
    if (stat(path.c_str(), &file) != 0) return BadInput(FileError(path, "read it").message());
    bytes += file.st_size;
    if (file.st_ctim.tv_sec > latest) settled = false;
    const std::string text =
        absl::StrCat(path, " ", file.st_ino, " ", file.st_size, " ", file.st_mtim.tv_sec, " ",
                     file.st_mtim.tv_nsec, " ", file.st_ctim.tv_sec, " ", file.st_ctim.tv_nsec);
    return XXH3_64bits(text.data(), text.size());
  };
  const auto content = [&](const std::string& path) { return HashContent(files, path); };
  ASSIGN_OR_RETURN(const uint64_t stamps, HashEach(paths, stamp));
  if (cache.folder.empty() || bytes < cache.least_bytes) return HashEach(paths, content);

  const std::filesystem::path entry = cache.folder / Hex(stamps);
  const std::string cached = ReadFile(entry, 16).value_or("");
  if (uint64_t known = 0; absl::SimpleHexAtoi(cached, &known) && Hex(known) == cached) return known;
  spdlog::info("reading {} MiB of images for their fingerprint, which is then noted in {}",
               FormatCount(bytes >> 20), Printable(cache.folder.string()));
  ASSIGN_OR_RETURN(const uint64_t fingerprint, HashEach(paths, content));
  if (settled) {
    // If this fails, the next start just hashes the files again.
    std::error_code ignored;
    std::filesystem::create_directories(cache.folder, ignored);
    WriteFile(entry, {Hex(fingerprint)}).IgnoreError();
  }
  return fingerprint;
}

}  // namespace accrual

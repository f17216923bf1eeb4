#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "data/data_file.h"
#include "data/part.h"
#include "data/reading.h"

namespace accrual {

// Whether it is a folder, or has an image's extension.
bool NamesImages(const DataFile& file);

// Lists the images, without decoding them. The class of an image in a named folder is the
// subfolder that it lies under, and that of an image named by itself is its own folder.
absl::StatusOr<Part> ListImages(const std::vector<DataFile>& files, Reading& reading);

// Where the fingerprints of large sets of images are cached, so that a host reads each set once.
struct FingerprintCache {
  // In this user's cache folder.
  static FingerprintCache OfUser();

  std::filesystem::path folder;  // Empty for none.
  int64_t least_bytes = int64_t{256} << 20;
  // A file that changed more recently could change again within one tick of its clock.
  std::chrono::seconds least_age{2};
};

// Hashes every byte of the files, several at a time, and refuses those that are not complete
// images. A cache entry is valid while each file keeps its path, inode, size, mtime and ctime, and
// each object its ETag.
absl::StatusOr<uint64_t> FingerprintImages(const std::vector<std::string>& paths,
                                           const FingerprintCache& cache,
                                           const InputFiles& files = {});

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/store/input_files.h"
#include "data/spool.h"

namespace accrual {

// A file or a folder that a job names.
struct DataFile {
  std::filesystem::path path;
  std::string member = {};  // As in `data.npz:member`.
  InputFiles files = {};

  std::string name() const { return member.empty() ? path.string() : path.string() + ":" + member; }
  bool is_folder() const { return files.IsFolder(path); }
  // In lower case, and from before any ".gz".
  std::string extension() const;
  // The content, unpacked if it is gzipped.
  absl::StatusOr<Bytes> Open(SpoolBudget& budget) const;
};

// Expands variables and wildcards. The matches of one pattern are sorted bytewise.
absl::StatusOr<std::vector<DataFile>> FindFiles(const std::vector<std::string>& patterns,
                                                const std::filesystem::path& root,
                                                const InputFiles& inputs);

// Replaces each folder that holds one table in parts, as Spark writes it, by those parts.
absl::StatusOr<std::vector<DataFile>> WithParts(const std::vector<DataFile>& files);

// The file as it is, or its content if it is gzipped.
absl::StatusOr<Bytes> Gunzip(const Bytes& whole, SpoolBudget& budget);

}  // namespace accrual

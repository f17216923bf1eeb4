// What `train` passes on to `server`.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <string>
#include <vector>

namespace accrual {

struct ServingFlags {
  std::filesystem::path out;
  bool overwrite = false;
  std::filesystem::path resume_from;
  double lease_seconds = 10;

  void AddTo(CLI::App& app);
  // The same flags, apart from the lease, for a child process.
  std::vector<std::string> FolderArguments() const;
};

}  // namespace accrual

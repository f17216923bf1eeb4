#pragma once

#include <filesystem>

namespace accrual {

struct BucketOptions {
  std::filesystem::path staging = {};  // Empty for the default.
  double timeout_seconds = 600;        // How long a store may be down before a wait for it fails.
};

}  // namespace accrual

#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/bucket/staging.h"

namespace accrual {

// What is to become of one file in a bucket. Making it twice in a row does no harm.
struct Change {
  enum class Kind : uint8_t { kWrite, kCopy, kRemove };

  Kind kind = Kind::kRemove;
  std::string name;
  // For kWrite: the first `size` bytes of that.
  std::shared_ptr<StagedFile> file = nullptr;
  size_t size = 0;
  std::string from = {};  // For kCopy.
  bool creates = false;   // Whether the name is known to be free before it.
};

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <string_view>

#include "data/part.h"
#include "data/reading.h"

namespace accrual {

// Parses files of one format, one after another, into a single part.
class PartReader {
 public:
  virtual ~PartReader() = default;

  // `name` is for messages.
  virtual absl::Status Add(const std::string& name, std::string_view content) = 0;
  // Call it once, after the last file.
  virtual absl::StatusOr<Part> Finish() = 0;
};

// The binary files of CIFAR-10, and of CIFAR-100 with its fine labels.
std::unique_ptr<PartReader> MakeCifarReader(Reading& reading);
std::unique_ptr<PartReader> MakeLibsvmReader(Reading& reading);

// Whether one of the first lines reads as `label index:value`.
bool LooksLikeLibsvm(std::string_view text);

}  // namespace accrual

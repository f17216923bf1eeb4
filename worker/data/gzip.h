#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "common/files.h"

namespace accrual {

bool IsGzip(std::string_view file);
absl::StatusOr<Bytes> Gunzip(std::string_view file);

}  // namespace accrual

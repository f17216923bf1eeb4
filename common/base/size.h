#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace accrual {

// In bytes. K, M, G and T are powers of 1024, with or without B or iB. `flag` is for the error.
absl::StatusOr<size_t> ParseSize(std::string_view flag, const std::string& text);

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>

#include "data/part.h"

namespace accrual {

// The same content has the same fingerprint, wherever it lies. This reads all of the data, except
// image files and remote arrays, whose share is already known.
uint64_t Fingerprint(std::span<const Part> parts);

// Fetches each remote array once, to refuse values that are not finite and, if `for_run`, to note
// the fingerprint of the parts up to it.
absl::Status ScanRemoteArrays(std::span<Part> parts, bool for_run);

}  // namespace accrual

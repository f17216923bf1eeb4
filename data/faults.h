#pragma once

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

#include <string_view>

#include "common/base/text.h"

namespace accrual {

// Between the faults in one status' message.
inline constexpr std::string_view kFaultSeparator = ". Also: ";

// Lets the user mend everything at once, where reading can go on after a fault.
inline void AddFault(const absl::Status& fault, absl::Status& all) {
  // A table may have thousands of files or columns, and all at fault.
  constexpr size_t kMaxBytes = 16'000;
  constexpr std::string_view kMore = "there are more; mend these, and check again";
  if (all.ok()) {
    all = fault;
  } else if (!fault.ok() && !all.message().ends_with(kMore)) {
    const bool full = all.message().size() > kMaxBytes;
    all = {all.code(),
           absl::StrCat(all.message(), kFaultSeparator, full ? kMore : fault.message())};
  }
}

// For the first of `count` faults of one kind. `thing` is as in "row".
inline absl::Status WithCount(const absl::Status& first, int64_t count, std::string_view thing) {
  if (count < 2) return first;
  return {first.code(), absl::StrCat(first.message(), " (", FormatCount(count - 1), " later ",
                                     thing, count > 2 ? "s are" : " is", " at fault too)")};
}

}  // namespace accrual

// The lines by which a server tells `train` how far it has come.
#pragma once

#include <string_view>

namespace accrual {

// Followed by the output folder, in C's escapes.
inline constexpr std::string_view kListeningNews = "listening ";
// From now on the folder holds the run, and any number of workers will do.
inline constexpr std::string_view kStartedNews = "started";

}  // namespace accrual

// The lines by which a server tells `train` how far it has come.
#pragma once

#include <string_view>

namespace accrual {

// Followed by its address, so that a server which replaces this one can take the same port.
inline constexpr std::string_view kMonitorNews = "monitor ";
// Followed by the output folder, in C's escapes.
inline constexpr std::string_view kListeningNews = "listening ";
// From now on the folder holds the run, and any number of workers will do.
inline constexpr std::string_view kStartedNews = "started";
// After that: some worker has joined, and gets work.
inline constexpr std::string_view kWorkingNews = "working";
// Of an external job. The server stays, for workers that have yet to fetch the model, until it is
// stopped.
inline constexpr std::string_view kFinishedNews = "finished";

}  // namespace accrual

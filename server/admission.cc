#include "server/admission.h"

#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"

namespace accrual {
namespace {

absl::Status CheckSameData(std::string_view key, const v1::DataInfo& theirs,
                           const v1::DataInfo& standard) {
  if (theirs.rows() == standard.rows() && theirs.fingerprint() == standard.fingerprint()) {
    return absl::OkStatus();
  }
  return BadInput(key, " differs from the first worker's (", FormatCount(theirs.rows()),
                  " rows against ", FormatCount(standard.rows()),
                  theirs.rows() == standard.rows() ? ", with other content" : "",
                  "); copy the same files, or point --data-root at them");
}

}  // namespace

absl::Status Admission::Admit(const v1::Ready& ready) {
  const auto plausible = [](int64_t rows) { return rows > 0 && rows <= UINT32_MAX; };
  if (ready.lanes() < 1 || ready.platforms().empty() || !plausible(ready.train().rows()) ||
      (job_.data().has_validation() ? !plausible(ready.validation().rows())
                                    : ready.has_validation())) {
    return absl::FailedPreconditionError(
        "Ready needs a lane, a platform, and rows for each of the job's splits");
  }
  const v1::Ready& first = first_ ? *first_ : ready;
  RETURN_IF_ERROR(CheckSameData("data.train", ready.train(), first.train()));
  RETURN_IF_ERROR(CheckSameData("data.validation", ready.validation(), first.validation()));
  const std::string& standard = first.platforms(0);
  for (const std::string& platform : ready.platforms()) {
    if (platform == standard || platforms_.contains(platform)) continue;
    if (job_.training().require_exact()) {
      return BadInput("the job has training.require_exact, and runs on '", standard, "', not '",
                      platform, "'; use devices of that kind");
    }
    spdlog::warn(
        "a worker runs on '{}', unlike the first ('{}'), so the run cannot be repeated "
        "bit for bit; training.require_exact would refuse it",
        Printable(platform), Printable(standard));
  }
  platforms_.insert(ready.platforms().begin(), ready.platforms().end());
  if (!first_) first_ = ready;
  return absl::OkStatus();
}

std::vector<std::string> Admission::InexactReasons() const {
  std::vector<std::string> reasons;
  if (job_.training().consistency() == v1::Training::ASP) {
    reasons.emplace_back("asp applies contributions in the order of their arrival");
  }
  if (!job_.training().deterministic()) reasons.emplace_back("training.deterministic is false");
  if (platforms_.size() > 1) {
    reasons.push_back("workers of several kinds: " + absl::StrJoin(platforms_, "; "));
  }
  return reasons;
}

}  // namespace accrual

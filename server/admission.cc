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
  if (ready.lanes() < 1 || !plausible(ready.train().rows()) ||
      (job_.data().has_validation() ? !plausible(ready.validation().rows())
                                    : ready.has_validation())) {
    return absl::FailedPreconditionError(
        "Ready needs a lane, and rows for each of the job's splits");
  }
  if (!first_) first_ = ready;
  RETURN_IF_ERROR(CheckSameData("data.train", ready.train(), first_->train()));
  RETURN_IF_ERROR(CheckSameData("data.validation", ready.validation(), first_->validation()));
  if (ready.platform() != first_->platform() && job_.training().require_exact()) {
    return BadInput("the job has training.require_exact, and runs on '", first_->platform(),
                    "', not '", ready.platform(), "'; use a worker of that kind");
  }
  if (platforms_.insert(ready.platform()).second && platforms_.size() > 1) {
    spdlog::warn(
        "a worker runs on '{}', unlike the first ('{}'), so the run cannot be repeated "
        "bit for bit; training.require_exact would refuse it",
        Printable(ready.platform()), Printable(first_->platform()));
  }
  return absl::OkStatus();
}

std::vector<std::string> Admission::InexactReasons() const {
  std::vector<std::string> reasons;
  if (job_.training().consistency() == v1::Training::ASP) {
    reasons.emplace_back("asp applies contributions in the order of their arrival");
  }
  if (platforms_.size() > 1) {
    reasons.push_back("workers of several kinds: " + absl::StrJoin(platforms_, "; "));
  }
  return reasons;
}

}  // namespace accrual

#include "server/standby/terms.h"

#include <absl/strings/str_cat.h>
#include <google/protobuf/text_format.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"

namespace accrual {
namespace {

using google::protobuf::TextFormat;

constexpr double kStepsInLease = 5;
constexpr double kRetrySeconds = 0.1;
constexpr std::string_view kAlive = "alive";
constexpr std::string_view kReleased = "released";

std::string TextOf(const v1::Term& term) {
  std::string text;
  TextFormat::PrintToString(term, &text);
  return text;
}

}  // namespace

bool HasTerms(const Disk& disk, int shard) { return disk.Has(TermFile(shard, 1)); }

absl::StatusOr<v1::Term> ReadTerm(const Disk& disk, int shard, int64_t number) {
  ASSIGN_OR_RETURN(const std::string text, disk.Get(TermFile(shard, number)));
  TextFormat::Parser parser;
  parser.AllowUnknownField(true);
  v1::Term term;
  // A damaged one still takes its number, and its holder is waited for like any other.
  if (!parser.ParseFromString(text, &term)) term.Clear();
  term.set_number(number);
  return term;
}

Terms::View Terms::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void Terms::Follow() {
  const std::lock_guard lock(mutex_);
  ScheduleLocked(0);
}

void Terms::Claim(int64_t number, bool paired, bool insist) {
  PendingClaim claim{own_, insist};
  claim.term.set_number(number);
  claim.term.set_paired(paired);
  const std::lock_guard lock(mutex_);
  claim_ = std::move(claim);
  view_.claiming = true;
  ScheduleLocked(0);
}

bool Terms::Release() {
  const std::lock_guard step_lock(step_mutex_);
  stopped_ = true;
  if (!view().held) return false;
  if (view().lost) return true;
  const absl::Status read = ReadNewest();
  // A bucket's disk answers nothing else once it has met the next term.
  if (read == LockedOut(runtime_.disk)) return true;
  if (read.ok() && !view().lost && !left_to_standby_) {
    runtime_.disk.Put(FileOf(kAlive), absl::StrCat(view().newest.number(), " ", kReleased, "\n"))
        .IgnoreError();  // The next server then waits for the lease.
  }
  return view().lost;
}

void Terms::ScheduleLocked(double seconds) {
  runtime_.later(seconds, [weak = weak_from_this(), step = ++next_step_]() -> std::optional<Event> {
    const std::shared_ptr<Terms> self = weak.lock();
    if (!self || !self->Step(step)) return std::nullopt;
    return event::Tick{};
  });
}

// Returns whether it has run.
bool Terms::Step(int64_t step) {
  const std::lock_guard step_lock(step_mutex_);
  std::unique_lock lock(mutex_);
  if (stopped_ || view_.lost || step != next_step_) return false;
  const std::optional<PendingClaim> claim = claim_;
  lock.unlock();
  // A claim comes alone, since training waits for it.
  absl::Status status = claim ? TryClaim(*claim) : ReadNewest();
  if (const View now = view(); !claim && status.ok() && now.newest.number() > 0 && !now.lost)
    status = now.held ? ShowAlive(now) : WatchHolder(now);
  lock.lock();
  view_.read |= status.ok();
  // While the store fails, the holder may be as unable to write as this server is to read.
  if (!status.ok()) view_.silent_seconds = 0;
  if (!status.ok() && view_.error.ok() && !absl::IsInvalidArgument(status))
    spdlog::warn("{}; trying again", Printable(status.message()));
  view_.error = status;
  if (step == next_step_)
    ScheduleLocked(claim_ ? kRetrySeconds : own_.lease_seconds() / kStepsInLease);
  return true;
}

absl::Status Terms::TryClaim(const PendingClaim& claim) {
  absl::Status status = runtime_.disk.BeginTerm(shard_, claim.term.number(), TextOf(claim.term));
  const bool beaten = absl::IsAlreadyExists(status);
  if (!status.ok() && !beaten && claim.insist) return status;
  // So that the server does not act on the view that made it claim.
  absl::Status read = beaten ? ReadNewest() : status;
  const std::lock_guard lock(mutex_);
  claim_.reset();
  view_.claiming = view_.released = false;
  view_.silent_seconds = 0;
  view_.lost |= beaten && view_.held;
  if (status.ok()) {
    view_.held = true;
    view_.newest = claim.term;
  }
  return read;
}

// Terms have no gaps, so it finds the newest in steps that double and then start over.
absl::Status Terms::ReadNewest() {
  v1::Term newest = view().newest;
  const int64_t before = newest.number();
  for (int64_t step = 1; step > 0;) {
    absl::StatusOr<v1::Term> term = ReadTerm(runtime_.disk, shard_, newest.number() + step);
    if (term.ok()) {
      newest = *std::move(term);
      step *= 2;
    } else if (absl::IsNotFound(term.status())) {
      step = step > 1 ? 1 : 0;
    } else {
      return term.status();
    }
  }
  if (newest.number() == before) return absl::OkStatus();
  last_beat_.reset();
  const std::lock_guard lock(mutex_);
  view_.released = view_.alive = false;
  view_.silent_seconds = 0;
  if (newest.holder() != own_.holder()) {
    view_.lost = view_.held;
  } else if (!claim_) {
    // A claim that seemed to fail had succeeded. Repeating it locks the earlier holder out.
    claim_ = {newest, /*insist=*/true};
    view_.claiming = true;
  }
  view_.newest = std::move(newest);
  return absl::OkStatus();
}

absl::Status Terms::ShowAlive(const View& view) {
  return runtime_.disk.Put(FileOf(kAlive), absl::StrCat(view.newest.number(), " ", ++beats_, "\n"));
}

absl::Status Terms::WatchHolder(const View& view) {
  absl::StatusOr<std::string> beat = runtime_.disk.Get(FileOf(kAlive));
  if (absl::IsNotFound(beat.status())) beat = "";
  RETURN_IF_ERROR(beat.status());
  const std::string prefix = absl::StrCat(view.newest.number(), " ");
  if (!beat->starts_with(prefix)) beat = "";
  const double now = runtime_.clock();
  // A longer gap means that this server was suspended, as the holder may have been.
  const double passed =
      std::min(now - std::exchange(watched_at_, now), 2 * own_.lease_seconds() / kStepsInLease);
  const std::optional<std::string> before = std::exchange(last_beat_, *beat);
  // Silence counts only while the store takes writes, and so while a standby could take over.
  if (before == *beat) RETURN_IF_ERROR(runtime_.disk.Put(FileOf("probe"), "\n"));
  const std::lock_guard lock(mutex_);
  view_.released = beat->starts_with(absl::StrCat(prefix, kReleased));
  view_.alive |= before && before != *beat;
  view_.silent_seconds = before == *beat ? view_.silent_seconds + passed : 0;
  return absl::OkStatus();
}

std::string Terms::FileOf(std::string_view name) const {
  return absl::StrCat(kTermsFolder, "/", shard_, "/", name);
}

}  // namespace accrual

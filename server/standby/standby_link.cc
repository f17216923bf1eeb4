#include "server/standby/standby_link.h"

#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/standby/timing.h"

namespace accrual {

StandbyLink::StandbyLink(int shard, int shards, Terms& terms, const WorkerTable& workers,
                         StandbyFeed::RecordSource record)
    : index_(shard), shards_(shards), terms_(terms), workers_(workers), record_(std::move(record)) {
  ReadTerms();
}

void StandbyLink::Attach(Shard* shard) {
  if (shard == shard_) return;
  if (shard_ != nullptr) shard_->SetCopy(nullptr);
  shard_ = shard;
  if (shard_ != nullptr && paired_) shard_->SetCopy(this);
  if (!feed_) return;
  stale_marks_ += feed_->marks();
  feed_.reset();
  v1::Feed feed;
  feed.set_discard(true);
  SendFeed(*stream_, std::move(feed));
}

void StandbyLink::SetLeaders(const v1::Leaders& leaders) {
  v1::Feed feed;
  *feed.mutable_leaders() = leaders_ = leaders;
  if (introduced_) SendFeed(*stream_, std::move(feed));
}

absl::Status StandbyLink::OnOffer(const std::shared_ptr<PeerStream>& stream,
                                  const v1::Report::Offer& offer) {
  if (offer.index() != index_ || offer.count() != shards_) {
    return BadInput("it is for shard ", offer.index(), " of ", offer.count(),
                    ", and this is shard ", index_, " of ", shards_,
                    "; give both the same --shard and --peers");
  }
  if (offer.format() != kCheckpointFormat)
    return BadInput("it is of another release than its primary; upgrade all servers together");
  if (stream_) return absl::UnavailableError(absl::StrCat("its standby is ", address_));
  stream_ = stream;
  address_ = offer.address();
  SetLease(terms_.own().lease_seconds());
  if (!paired_ && !std::exchange(claiming_, true))
    terms_.Claim(term_.number() + 1, /*paired=*/true, /*insist=*/true);
  return absl::OkStatus();
}

absl::Status StandbyLink::OnReport(const v1::Report& report) {
  if (report.has_received() && stale_marks_ > 0) {
    --stale_marks_;
    return absl::OkStatus();
  }
  if (report.has_received() && feed_) return feed_->OnReceived();
  return Violation("a standby only answers marks");
}

void StandbyLink::OnLost(const absl::Status& reason) {
  if (dropping_) return;
  spdlog::warn("the standby at {} was lost{}{}", Printable(address_), reason.ok() ? "" : ": ",
               Printable(reason.message()));
  if (!was_ready_) return Drop();
  // Its stream stays open meanwhile, or it would take that for the primary's death.
  dropping_ = claiming_ = true;
  terms_.Claim(term_.number() + 1, /*paired=*/true, /*insist=*/true);
}

void StandbyLink::OnTick(double now) {
  const double passed = gap_.Next(now);
  ReadTerms();
  if (!introduced_) return;
  silent_seconds_ = stream_->TakeHeard() ? 0 : silent_seconds_ + passed;
  const bool heard = workers_.HeardWithin(kWorkersHeardLeases * lease_seconds_);
  if (silent_seconds_ <= (heard ? kDropLeases : kDropUnheardLeases) * lease_seconds_) return;
  OnLost(SilentFor(silent_seconds_));
}

void StandbyLink::ReadTerms() {
  const Terms::View view = terms_.view();
  claiming_ = view.claiming;
  if (view.lost) {
    standing_ = absl::UnavailableError("another server has taken this shard over");
  } else if (view.held) {
    term_ = view.newest;
    paired_ = term_.paired();
    if (shard_ != nullptr && paired_) shard_->SetCopy(this);
  }
}

void StandbyLink::Advance() {
  if (!paired_ || claiming_ || !standing_.ok()) return;
  if (dropping_) Drop();
  if (stream_ && !std::exchange(introduced_, true)) {
    spdlog::info("a standby joined from {}", Printable(address_));
    v1::Feed feed;
    *feed.mutable_term() = term_;
    *feed.mutable_leaders() = leaders_;
    SendFeed(*stream_, std::move(feed));
  }
  BeginFeed();
  if (feed_ && feed_->ready() && !std::exchange(was_ready_, true))
    spdlog::info("the standby has caught up");
  if (shard_ != nullptr) shard_->ReportHeld();
}

void StandbyLink::BeginFeed() {
  if (feed_ || !introduced_ || dropping_ || shard_ == nullptr || !shard_->holds_all() ||
      shard_->update_due() || !shard_->memory()) {
    return;
  }
  SetLease(shard_->start().lease_seconds());
  feed_.emplace(stream_, *shard_, record_);
}

void StandbyLink::SetLease(double seconds) {
  lease_seconds_ = seconds;
  stream_->SendHeartbeats(kHeartbeatLeases * seconds);
}

void StandbyLink::Drop() {
  was_ready_ = dropping_ = false;
  End(absl::UnavailableError("its primary has gone on without it"));
  address_.clear();
  silent_seconds_ = 0;
  stale_marks_ = 0;
}

void StandbyLink::End(const absl::Status& reason) {
  if (was_ready_ && !dropping_ && IsLoss(reason)) terms_.LeaveToStandby();
  if (stream_) std::exchange(stream_, nullptr)->Close(reason);
  feed_.reset();
  introduced_ = false;
}

v1::JobStatus::Standby StandbyLink::Describe() const {
  v1::JobStatus::Standby standby;
  standby.set_shard(index_);
  if (!introduced_ || dropping_) return standby;
  standby.set_address(address_);
  standby.set_ready(feed_ && feed_->ready());
  return standby;
}

void StandbyLink::OnHeld(const std::deque<Contribution>& due) {
  if (feed_) feed_->OnHeld(due);
}

void StandbyLink::OnCommit(const v1::Commit& commit) {
  // Under ASP, this may be the only moment at which no update is due.
  if (!feed_) return BeginFeed();
  feed_->OnCommit(commit);
}

void StandbyLink::OnResume(const v1::Order::Start& start) {
  if (!feed_) return;
  feed_->OnResume(start);
  SetLease(start.lease_seconds());
}

}  // namespace accrual

#pragma once

#include <absl/status/status.h>

#include <memory>
#include <optional>
#include <string>

#include "server/standby/standby_feed.h"
#include "server/standby/terms.h"

namespace accrual {

// A primary's side of its standby's stream. It lets one standby in, keeps that fed, and goes on
// without it only once it has created the next term, which the standby then cannot.
class StandbyLink : public Shard::Copy {
 public:
  // The references must outlive it. `record` is empty except on shard 0.
  StandbyLink(int shard, int shards, Terms& terms, const WorkerTable& workers,
              StandbyFeed::RecordSource record = {});
  ~StandbyLink() override { Attach(nullptr); }

  // The shard to copy from now on, which must live until the next call. May be null.
  void Attach(Shard* shard);
  // For a standby that takes over a shard other than 0.
  void SetLeaders(const v1::Leaders& leaders);

  bool Owns(const PeerStream* stream) const { return stream == stream_.get(); }
  // An error from these two is the standby's fault.
  absl::Status OnOffer(const std::shared_ptr<PeerStream>& stream, const v1::Report::Offer& offer);
  absl::Status OnReport(const v1::Report& report);
  void OnLost(const absl::Status& reason);
  void OnTick(double now);
  // Call it after each event.
  void Advance();
  void SendRecord() const {
    if (feed_) feed_->SendRecord();
  }
  // Unless `reason` is a loss, the standby ends too.
  void End(const absl::Status& reason);

  // Whether the shard has a standby, or may get one back.
  bool paired() const { return paired_; }
  // Whether training waits for the term in which it has no standby.
  bool awaits_store() const { return dropping_; }
  int64_t term() const { return term_.number(); }
  v1::JobStatus::Standby Describe() const;
  // Not OK once another server has taken over.
  const absl::Status& standing() const { return standing_; }

  void OnHeld(const std::deque<Contribution>& due) override;
  bool behind() const override { return dropping_ || (feed_ && feed_->behind()); }
  void OnCommit(const v1::Commit& commit) override;
  void OnResume(const v1::Order::Start& start) override;

 private:
  void ReadTerms();
  void BeginFeed();
  void SetLease(double seconds);
  void Drop();

  const int index_;
  const int shards_;
  Terms& terms_;
  const WorkerTable& workers_;
  const StandbyFeed::RecordSource record_;
  Shard* shard_ = nullptr;
  v1::Leaders leaders_;
  v1::Term term_;
  bool paired_ = false;
  bool claiming_ = false;
  absl::Status standing_;
  TickGap gap_;

  // The rest is about the present standby.
  std::shared_ptr<PeerStream> stream_;
  std::string address_;
  double lease_seconds_ = 0;
  double silent_seconds_ = 0;
  bool introduced_ = false;
  std::optional<StandbyFeed> feed_;
  int stale_marks_ = 0;  // Of earlier feeds, still to be answered.
  bool was_ready_ = false;
  bool dropping_ = false;
};

}  // namespace accrual

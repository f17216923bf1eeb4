#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "server/shard/shard.h"

namespace accrual {

void SendFeed(PeerStream& stream, v1::Feed feed);

// What a primary sends its standby: a copy of the shard while training goes on, and then each
// update's gradient.
//
// The dense buffers go at once. The rows follow in ranges of buckets, each as it is at that time,
// and a gradient has only the rows that have gone before it. So no second copy of the tables is
// needed.
class StandbyFeed {
 public:
  // Returns the bytes for Feed.record, with or without the preprocessing.
  using RecordSource = std::function<std::string(bool whole)>;

  // `shard` must outlive it, hold all updates, and have none due. `record` may be empty.
  StandbyFeed(std::shared_ptr<PeerStream> stream, Shard& shard, RecordSource record);

  // As in Shard::Copy.
  void OnHeld(const std::deque<Contribution>& due);
  bool behind() const;
  void OnCommit(const v1::Commit& commit);
  void OnResume(const v1::Order::Start& start);

  // As it is now, which is otherwise sent with the next update.
  void SendRecord() const;
  // Fails if nothing was left to be received.
  absl::Status OnReceived();
  // That are still to be answered.
  int marks() const { return static_cast<int>(marks_.size()); }
  // Whether the standby was told that it may take over.
  bool ready() const { return stage_ == Stage::kReady; }

 private:
  enum class Stage : uint8_t { kCopying, kCatchingUp, kReady };

  // Of a Feed.mark that has not been answered.
  struct Mark {
    bool of_copy = false;
    size_t bytes = 0;
  };

  void Send(v1::Feed feed) const { SendFeed(*stream_, std::move(feed)); }
  void Send(v1::Order order) const;
  void SendMark(v1::Feed feed, Mark mark);
  void Advance();
  void CopyRows();

  const std::shared_ptr<PeerStream> stream_;
  Shard& shard_;
  const RecordSource record_;
  Stage stage_ = Stage::kCopying;
  Buckets copied_;
  std::deque<Mark> marks_;
  bool copy_under_way_ = true;
  size_t gradient_bytes_ = 0;  // On their way.
  double allowed_marks_ = 0;   // While it catches up.
};

}  // namespace accrual

#include "server/standby/standby_feed.h"

#include <algorithm>

#include "common/net/row_messages.h"
#include "common/tensor/chunks.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

// Each copy of rows scans a sixteenth of the tables, however few it takes.
constexpr size_t kRowBytesAtOnce = size_t{16} << 20;
// Beyond both, training waits for the copy.
constexpr size_t kMaxGradientBytes = size_t{256} << 20;
constexpr size_t kMaxLargeGradients = 3;

}  // namespace

void SendFeed(PeerStream& stream, v1::Feed feed) {
  v1::ServerMessage message;
  *message.mutable_feed() = std::move(feed);
  stream.Send(std::move(message), {});
}

StandbyFeed::StandbyFeed(std::shared_ptr<PeerStream> stream, Shard& shard, RecordSource record)
    : stream_(std::move(stream)),
      shard_(shard),
      record_(std::move(record)),
      copied_(shard.tables().buckets()) {
  if (!shard.tables().empty()) copied_.end = copied_.begin;
  const std::vector<HostBuffer> buffers = shard.parameters().CopyBuffers();
  v1::Order order;
  v1::Order::Start& start = *order.mutable_start() = shard.start();
  start.clear_file();
  start.clear_from_memory();
  start.set_hold(true);
  start.set_buffers(static_cast<int>(buffers.size()));
  *start.mutable_position() = shard.position();
  *start.mutable_memory() = shard.memory().value_or(v1::Memory());
  Send(order);
  for (const HostBuffer& buffer : buffers) {
    ForEachChunk(buffer, [&](v1::Chunk chunk) {
      *order.mutable_state() = std::move(chunk);
      Send(order);
    });
  }
  v1::Feed feed;
  if (record_) feed.set_record(record_(/*whole=*/true));
  SendMark(std::move(feed), {.of_copy = true});
}

void StandbyFeed::OnHeld(const std::deque<Contribution>& due) {
  size_t bytes = 0;
  v1::Feed feed;
  for (const Contribution& gradient : due) {
    ForEachRowMessage(gradient.tables, copied_, [&](const std::vector<RowSlice>& slices) {
      if (feed.has_values() || !feed.rows().empty()) Send(std::exchange(feed, {}));
      for (const RowSlice& slice : slices) {
        *feed.add_rows() = slice.ToMessage(/*with_values=*/true);
        bytes += slice.ids.size_bytes() + slice.values.bytes().size();
      }
    });
    ForEachChunk(gradient.values, [&](v1::Chunk chunk) {
      if (feed.has_values()) Send(std::exchange(feed, {}));
      *feed.mutable_values() = std::move(chunk);
    });
    bytes += gradient.values.bytes().size();
    *feed.mutable_sum() = Describe(gradient);
  }
  feed.set_due(true);
  if (record_) feed.set_record(record_(/*whole=*/false));
  gradient_bytes_ += bytes;
  SendMark(std::move(feed), {.bytes = bytes});
}

bool StandbyFeed::behind() const {
  if (stage_ == Stage::kCopying)
    return gradient_bytes_ > kMaxGradientBytes && marks_.size() > kMaxLargeGradients;
  return static_cast<double>(marks_.size()) > allowed_marks_;
}

void StandbyFeed::OnCommit(const v1::Commit& commit) {
  v1::Order order;
  *order.mutable_commit() = commit;
  Send(std::move(order));
  Advance();
}

void StandbyFeed::OnResume(const v1::Order::Start& start) {
  v1::Order order;
  *order.mutable_start() = start;
  Send(std::move(order));
  Advance();
}

void StandbyFeed::SendRecord() const {
  v1::Feed feed;
  feed.set_record(record_(/*whole=*/false));
  Send(std::move(feed));
}

absl::Status StandbyFeed::OnReceived() {
  if (marks_.empty()) return Violation("it answered a mark that was not sent");
  if (marks_.front().of_copy) copy_under_way_ = false;
  gradient_bytes_ -= marks_.front().bytes;
  marks_.pop_front();
  // One new update for every two that arrive, so it catches up on any link, and without a pause.
  allowed_marks_ = std::max(allowed_marks_ - 0.5, 0.0);
  Advance();
  return absl::OkStatus();
}

void StandbyFeed::Advance() {
  if (stage_ == Stage::kCopying && !copy_under_way_) {
    if (copied_.end == shard_.tables().buckets().end) {
      stage_ = Stage::kCatchingUp;
      allowed_marks_ = static_cast<double>(marks_.size());
    } else if (!shard_.update_due()) {  // Its gradient has left without these rows.
      CopyRows();
    }
  }
  if (stage_ != Stage::kCatchingUp || !marks_.empty()) return;
  stage_ = Stage::kReady;
  allowed_marks_ = 0;
  v1::Feed feed;
  feed.set_ready(true);
  Send(std::move(feed));
}

void StandbyFeed::CopyRows() {
  TableStore& tables = shard_.tables();
  const Buckets all = tables.buckets();
  size_t bytes = 1;
  for (const RowMap* map : tables.maps()) bytes += map->bytes();
  // In several steps even if they are small, so that every job takes the same path.
  const size_t buckets = all.end - all.begin;
  const size_t step = std::max<size_t>(std::min(buckets * kRowBytesAtOnce / bytes, buckets / 2), 1);
  v1::Order::ReadRows wanted;
  wanted.set_with_state(true);
  wanted.set_begin(copied_.end);
  wanted.set_end(copied_.end = std::min(copied_.end + static_cast<int>(step), all.end));
  for (int table = 0; table < tables.graph().tables_size(); ++table) {
    wanted.set_table(table);
    for (const RowBlock& block : tables.Copy(wanted)) {
      v1::Order order;
      order.set_row_block(ToCord(block));
      Send(std::move(order));
    }
  }
  copy_under_way_ = true;
  SendMark({}, {.of_copy = true});
}

void StandbyFeed::Send(v1::Order order) const {
  v1::Feed feed;
  *feed.mutable_order() = std::move(order);
  Send(std::move(feed));
}

void StandbyFeed::SendMark(v1::Feed feed, Mark mark) {
  feed.set_mark(true);
  marks_.push_back(mark);
  Send(std::move(feed));
}

}  // namespace accrual

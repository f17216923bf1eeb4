#include "client/gradient_sender.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "common/net/row_messages.h"
#include "common/tensor/chunks.h"

namespace accrual {

// The way to one shard. The connection's thread cuts and encodes the chunks, so that no lane waits
// for that, and may outlive the sender.
class GradientSender::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(Connection& connection, const v1::Shard& shard, const Codec& codec)
      : connection_(connection), shard_(shard), codec_(codec.On(shard)) {}

  Connection& connection() const { return connection_; }

  // Sends from `begin` up to `end`, or up to the first element that it has sent before.
  // Returns whether any chunks go. Each has the fields of `header`.
  bool SendAhead(const v1::ClientMessage& header, const HostBuffer& contribution, size_t begin,
                 size_t end) {
    const HostBuffer part = contribution.Slice(shard_.begin(), shard_.end());
    const auto within = [&](size_t element) {
      return std::clamp<size_t>(element, shard_.begin(), shard_.end()) - shard_.begin();
    };
    begin = within(begin);
    end = within(end);
    if (begin >= end || (codec_.plain() && connection_.shared_memory().CanLend(part))) return false;
    connection_.Post(
        [self = shared_from_this(), header, part, begin, end](Connection::Write write) {
          return self->WriteAhead(header, part, begin, end, write);
        });
    return true;
  }

  void Restart() {
    connection_.Post([self = shared_from_this()](Connection::Write write) {
      v1::ClientMessage message;
      message.set_restart(true);
      return std::exchange(self->sent_, {}).empty() || write(message);
    });
  }

  void SendRows(const RowSet& rows, Buckets buckets) {
    ForEachRowMessage(rows, buckets, [&](const std::vector<RowSlice>& slices) {
      v1::ClientMessage message;
      const std::optional<v1::Loan> loan = LendRows(slices);
      if (loan) *message.mutable_row_values() = *loan;
      for (const RowSlice& slice : slices) {
        v1::Rows& piece = *message.add_rows() = slice.ToMessage(/*with_values=*/!loan);
        if (loan) piece.set_lent(std::ssize(slice.values.span()));
      }
      connection_.Send(std::move(message));
    });
  }

  void SendRest(v1::ClientMessage trailer, const HostBuffer& contribution) {
    ++unsent_;
    // Counts down when the writer goes, whether or not it has run.
    const std::shared_ptr<Stream> self(this, [owner = shared_from_this()](Stream* stream) {
      --stream->unsent_;
      stream->unsent_.notify_all();
    });
    connection_.Post(
        [self, trailer = std::move(trailer),
         part = contribution.Slice(shard_.begin(), shard_.end())](Connection::Write write) mutable {
          return self->WriteRest(trailer, std::move(part), write);
        });
  }

  void AwaitUnsent(int most) {
    for (int unsent = unsent_; unsent > most; unsent = unsent_) unsent_.wait(unsent);
  }

 private:
  // One copy here spares those through the kernel.
  std::optional<v1::Loan> LendRows(const std::vector<RowSlice>& slices) {
    if (!connection_.shared_memory().peer_accepts()) return std::nullopt;
    size_t floats = 0;
    for (const RowSlice& slice : slices) floats += slice.values.size();
    const HostBuffer joined = row_buffers_.Acquire(floats);
    if (!connection_.shared_memory().CanLend(joined)) return std::nullopt;
    float* out = joined.data();
    for (const RowSlice& slice : slices) out = std::ranges::copy(slice.values.span(), out).out;
    return connection_.shared_memory().Lend(joined);
  }

  // Back to front, as the backward pass makes them.
  bool WriteAhead(v1::ClientMessage message, const HostBuffer& part, size_t begin, size_t end,
                  Connection::Write write) {
    if (const auto next = sent_.lower_bound(begin); next != sent_.end())
      end = std::min(end, next->first);
    if (end > begin) sent_[begin] = end;
    while (end > begin) {
      const size_t first = end > codec_.plain_end ? std::max(begin, codec_.plain_end) : begin;
      const size_t offset = first + (end - first - 1) / kChunkElements * kChunkElements;
      message.clear_contribution();
      cutter_.Cut(part, offset, end, codec_, *message.mutable_contribution());
      if (!write(message)) return false;
      message.clear_sharing();
      end = offset;
    }
    return true;
  }

  // The trailer goes with the last chunk, so a small model costs one write.
  bool WriteRest(v1::ClientMessage& trailer, HostBuffer part, Connection::Write write) {
    std::map<size_t, size_t> sent = std::exchange(sent_, {});
    const bool whole = sent.empty();
    if (auto loan =
            whole && codec_.plain() ? connection_.shared_memory().Lend(part) : std::nullopt) {
      *trailer.mutable_contribution()->mutable_loan() = *std::move(loan);
      part = {};  // The loan may be back before this thread runs again, and is then reused.
      return write(trailer);
    }
    sent[part.size()] = part.size();
    size_t offset = 0;
    for (const auto& [begin, end] : sent) {
      // Even an empty part needs a chunk.
      while (offset < begin || (whole && !trailer.has_contribution())) {
        if (trailer.has_contribution()) {
          v1::ClientMessage message;
          message.mutable_contribution()->Swap(trailer.mutable_contribution());
          if (!write(message)) return false;
        }
        offset = cutter_.Cut(part, offset, begin, codec_, *trailer.mutable_contribution());
      }
      offset = end;
    }
    return write(trailer);
  }

  Connection& connection_;
  const v1::Shard shard_;
  const Codec codec_;
  RowBuffers row_buffers_;
  std::atomic<int> unsent_ = 0;  // Contributions.
  // These two belong to the connection's thread.
  ChunkCutter cutter_;
  std::map<size_t, size_t> sent_;  // From the begin of each range, its end.
};

GradientSender::GradientSender(const v1::Seat& seat, const std::vector<Connection*>& connections,
                               v1::Training training, int lanes)
    : training_(std::move(training)), lanes_(lanes) {
  for (int i = 0; i < seat.shards_size(); ++i) {
    streams_.push_back(
        std::make_shared<Stream>(*connections[i], seat.shards(i), PushCodec(training_)));
  }
}

void GradientSender::SendAhead(const v1::Lease& lease, const HostBuffer& contribution,
                               size_t begin) {
  // A sparse codec would keep values that may yet turn out to be NaN. Under ASP, another lane's
  // finished contribution would grow stale behind this one.
  const bool bsp = training_.consistency() == v1::Training::BSP;
  if (PushCodec(training_).remembers() || (!bsp && lanes_ > 1)) return;
  Push& push = under_way_ ? *under_way_ : under_way_.emplace(Push{lease.id()});
  if (push.lease != lease.id()) return;
  v1::ClientMessage header;
  // An update adds two contributions at no extra cost.
  if (bsp && training_.accrue() && training_.slots() > lease.assignments_size() + 1) {
    header.mutable_slots()->set_round(lease.round());
    header.mutable_slots()->set_first(lease.assignments(0).slot());
    header.mutable_slots()->set_count(lease.assignments_size());
  }
  for (const auto& stream : streams_)
    push.has_chunks |= stream->SendAhead(header, contribution, begin, contribution.size());
}

void GradientSender::SendBucket(const v1::Lease& lease, const HostBuffer& contribution,
                                size_t begin, size_t end) {
  Push& push = under_way_ ? *under_way_ : under_way_.emplace(Push{lease.id()});
  if (push.lease != lease.id()) return;
  for (const auto& stream : streams_)
    push.has_chunks |= stream->SendAhead({}, contribution, begin, end);
}

void GradientSender::Send(LeaseResult result) {
  if (under_way_ && under_way_->lease != result.trailer.lease()) {
    return waiting_.push_back(std::move(result));
  }
  const std::optional<Push> push = std::exchange(under_way_, std::nullopt);
  for (const auto& stream : streams_) {
    if (result.restart) stream->Restart();
  }
  Finish(result, push && push->has_chunks && !result.restart);
  for (const LeaseResult& next : std::exchange(waiting_, {})) Finish(next, /*has_chunks=*/false);
  // These codecs push each slot by itself, so a slow link would leave a buffer queued for each.
  if (const Codec codec = PushCodec(training_); codec.plain() || codec.remembers()) return;
  for (const auto& stream : streams_) stream->AwaitUnsent(lanes_ + 1);
}

void GradientSender::Finish(const LeaseResult& result, bool has_chunks) {
  Connection& leader = streams_.front()->connection();
  constexpr size_t kPieceBytes = kChunkElements * sizeof(float);
  for (size_t i = 0; i < result.outputs.size(); i += kPieceBytes) {
    v1::ClientMessage message;
    message.set_outputs(result.outputs.substr(i, kPieceBytes));
    leader.Send(std::move(message));
  }
  v1::ClientMessage message;
  *message.mutable_trailer() = result.trailer;
  // What has begun must be finished, even if it is of no use.
  if (!has_chunks && (!result.contribution || message.trailer().non_finite())) {
    return leader.Send(std::move(message));
  }
  const auto shards = static_cast<int>(streams_.size());
  for (int shard = 0; shard < shards; ++shard) {
    streams_[shard]->SendRows(result.rows, Buckets().Part(shard, shards));
    streams_[shard]->SendRest(message, result.contribution);
  }
}

}  // namespace accrual

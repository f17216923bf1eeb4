#include "worker/pusher.h"

#include <algorithm>

#include "common/chunks.h"
#include "kernels/cpu/vector_math.h"

namespace accrual {

Pusher::Pusher(const v1::Seat& seat, std::vector<Connection*> connections, const Codec& codec,
               int lanes, bool pinned)
    : shards_(seat.shards().begin(), seat.shards().end()),
      connections_(std::move(connections)),
      codec_(codec),
      lanes_(lanes),
      pinned_(pinned),
      copies_(shards_.back().end()) {
  for (size_t i = 0; i < shards_.size(); ++i) connections_[i]->SetCodec(codec.On(shards_[i]));
}

void Pusher::PushAhead(const Floats& contribution, size_t begin) {
  // A sparse codec would keep values that may yet turn out to be NaN.
  if (codec_.remembers()) return;
  begun_ = true;
  for (size_t i = 0; i < shards_.size(); ++i) {
    const size_t first = shards_[i].begin();
    const size_t end = shards_[i].end();
    if (std::max(begin, first) >= end) continue;
    connections_[i]->SendAhead(contribution.Slice(first, end), std::max(begin, first) - first);
  }
}

void Pusher::SendOutputs(std::span<const Ranked> ranked) {
  constexpr size_t kRowsInMessage = kChunkElements * sizeof(float) / sizeof(Ranked);
  while (!ranked.empty()) {
    const std::span<const Ranked> rows = ranked.first(std::min(kRowsInMessage, ranked.size()));
    v1::ClientMessage message;
    message.mutable_outputs()->assign(reinterpret_cast<const char*>(rows.data()),
                                      rows.size_bytes());
    connections_.front()->Send(std::move(message), {});
    ranked = ranked.subspan(rows.size());
  }
}

void Pusher::Push(const LeaseResult& result) {
  SendOutputs(result.ranked);
  v1::ClientMessage message;
  v1::Trailer& trailer = *message.mutable_trailer();
  trailer = result.trailer;
  Floats contribution = result.contribution;
  if (contribution && pinned_ && copies_.can_share() &&
      std::ranges::any_of(connections_, &Connection::SharesMemory)) {
    contribution = copies_.Acquire();
    std::ranges::copy(result.contribution.span(), contribution.data());
    // A server takes a lender's word, and a team does not check its sums.
    if (!AllFinite(contribution.data(), contribution.size())) trailer.set_non_finite(true);
  }
  // What has begun must be finished, even if it is of no use.
  if (!std::exchange(begun_, false) && (!contribution || trailer.non_finite())) {
    return connections_.front()->Send(message, {});
  }
  for (size_t i = 0; i < shards_.size(); ++i) {
    connections_[i]->Send(message, contribution.Slice(shards_[i].begin(), shards_[i].end()));
  }
  // These codecs push each slot by itself, so a slow link would leave a buffer queued for each.
  if (codec_.plain() || codec_.remembers()) return;
  for (Connection* connection : connections_) connection->AwaitUnsent(lanes_ + 1);
}

}  // namespace accrual

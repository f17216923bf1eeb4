#include "server/standby/shard_copy.h"

#include "common/base/status.h"
#include "server/schedule/shard_layout.h"

namespace accrual {

absl::Status ShardCopy::Add(v1::Feed& feed) {
  if (feed.has_order()) RETURN_IF_ERROR(OnOrder(*feed.mutable_order()));
  if (feed.has_values() || !feed.rows().empty()) RETURN_IF_ERROR(OnGradient(feed));
  if (!feed.record().empty()) RETURN_IF_ERROR(OnRecord(feed.record()));
  ready_ |= feed.ready() && shard_;
  return absl::OkStatus();
}

absl::Status ShardCopy::OnOrder(v1::Order& order) {
  if (order.has_start() && !order.start().from_memory()) {
    if (loader_ || shard_) return OrderDoesNotFit();
    loader_.emplace(std::move(*order.mutable_start()), index_, count_, runtime_);
    return absl::OkStatus();
  }
  if (loader_) {
    RETURN_IF_ERROR(loader_->Receive(order));
    shard_ = loader_->Take();
    if (!shard_) return absl::OkStatus();
    loader_.reset();
    buffers_ = BufferPool(SizeOf(shard_->range()));
    return absl::OkStatus();
  }
  if (!shard_) return OrderDoesNotFit();
  if (order.has_row_block()) {
    ASSIGN_OR_RETURN(const RowBlock block, FromCord(order.row_block()));
    return shard_->tables().Load(block);
  }
  if (!order.has_start() && !order.has_commit()) return OrderDoesNotFit();
  const int64_t before = shard_->position().version();
  RETURN_IF_ERROR(order.has_start() ? shard_->Resume(order.start()) : shard_->Execute(order));
  if (shard_->position().version() > before) record_ = std::move(held_record_);
  return absl::OkStatus();
}

absl::Status ShardCopy::OnGradient(v1::Feed& feed) {
  if (!shard_) return OrderDoesNotFit();
  HostBuffer no_loan;
  for (v1::Rows& rows : *feed.mutable_rows()) RETURN_IF_ERROR(rows_.Add(std::move(rows), no_loan));
  if (feed.has_values()) {
    if (!values_.started()) values_ = ChunkAssembler(buffers_.Acquire());
    RETURN_IF_ERROR(values_.Add(feed.values()).status());
  }
  if (!feed.has_sum()) return absl::OkStatus();
  if (!values_.complete()) return OrderDoesNotFit();
  due_.push_back(ContributionOf(feed.sum(), std::exchange(values_, {}).buffer(), rows_.Take()));
  RETURN_IF_ERROR(shard_->tables().Check(due_.back().tables).status());
  if (feed.due()) shard_->Hold(std::exchange(due_, {}));
  return absl::OkStatus();
}

absl::Status ShardCopy::OnRecord(const std::string& bytes) {
  if (!shard_) return OrderDoesNotFit();
  v1::Record& record = shard_->update_due() ? held_record_ : record_;
  if (!record.ParseFromString(bytes)) return OrderDoesNotFit();
  if (record.has_preprocessing()) preprocessing_ = std::move(*record.mutable_preprocessing());
  return absl::OkStatus();
}

void ShardCopy::MoveTo(Takeover& takeover) {
  takeover.shard = std::move(shard_);
  takeover.record = std::move(record_);
  takeover.held_record = std::move(held_record_);
  if (!preprocessing_) return;
  *takeover.record.mutable_preprocessing() = *preprocessing_;
  *takeover.held_record.mutable_preprocessing() = *std::move(preprocessing_);
}

}  // namespace accrual

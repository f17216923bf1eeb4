#include "server/rpc/grpc_stream.h"

#include <grpcpp/alarm.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "common/base/status.h"
#include "common/net/row_messages.h"
#include "common/net/shared_memory_channel.h"
#include "common/tensor/chunks.h"
#include "kernels/cpu/vector_math.h"

namespace accrual {
namespace {

// Beyond this, leases go ahead of their weights, so that a worker can start on its data.
constexpr size_t kElementsWithLeases = size_t{1} << 16;

// Reading goes on past an event::Partial, so this bounds their number.
constexpr size_t kMinPartialElements = size_t{1} << 16;

using Traits = grpc::SerializationTraits<google::protobuf::Message>;

// gRPC's rules for a reactor: one read and one write at a time, a message untouched until its
// write is done, and exactly one Finish, with no operation started after it.
class Stream : public StreamReactor, public PeerStream {
 public:
  Stream(grpc::CallbackServerContext& context, bool share_memory, BlockingQueue<Event>& events)
      : context_(context),
        events_(events),
        shared_memory_(SharedMemoryChannel::End::kServer, share_memory) {}

  void Open(std::shared_ptr<Stream> self, double hello_seconds) {
    const auto patience =
        std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(hello_seconds));
    hello_alarm_.Set(std::chrono::system_clock::now() + patience,
                     [weak = std::weak_ptr(self)](bool rang) {
                       const std::shared_ptr<Stream> stream = rang ? weak.lock() : nullptr;
                       if (stream && !stream->greeted_)
                         stream->Close(absl::UnavailableError("no Hello came in time"));
                     });
    self_ = std::move(self);
    ReadNext();
  }

  void Accept(const BufferPool& staging, int backlog) override {
    const std::lock_guard lock(mutex_);
    staging_ = staging;
    backlog_ = backlog;
  }

  void Send(v1::ServerMessage message, Weights weights) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    if (weights.values && std::ranges::count_if(outbox_, &Outgoing::has_weights) >= backlog_) {
      return FailLocked(absl::ResourceExhaustedError("it does not read the weights it is sent"));
    }
    outbox_.push_back({std::move(message), std::move(weights)});
    PumpLocked();
  }

  std::optional<v1::Loan> Lend(const HostBuffer& values) override {
    return shared_memory_.Lend(values);
  }

  void SendHeartbeats(double seconds) override {
    const std::lock_guard lock(mutex_);
    if (std::exchange(heartbeat_seconds_, seconds) != seconds) BeatLaterLocked();
  }

  void Close(const absl::Status& reason) override {
    const std::lock_guard lock(mutex_);
    CloseLocked(reason);
  }

  bool TakeHeard() override { return heard_.exchange(false) || !reading_; }
  bool TakeMoved() override { return moved_.exchange(false); }

 private:
  struct Outgoing {
    v1::ServerMessage message;
    Weights weights;
    size_t offset = 0;

    bool has_weights() const { return static_cast<bool>(weights.values); }
  };

  // In place of any beat that was to come.
  void BeatLaterLocked() {
    if (closing_) return;
    const std::chrono::duration<double> interval(heartbeat_seconds_);
    heartbeat_alarm_.emplace().Set(
        std::chrono::system_clock::now() + std::chrono::round<std::chrono::milliseconds>(interval),
        [weak = std::weak_ptr(self_)](bool rang) {
          const std::shared_ptr<Stream> stream = rang ? weak.lock() : nullptr;
          if (!stream) return;
          const std::lock_guard lock(stream->mutex_);
          if (!stream->closing_ && stream->outbox_.empty()) stream->outbox_.emplace_back();
          stream->PumpLocked();
          stream->BeatLaterLocked();
        });
  }

  void ReadNext() {
    const std::lock_guard lock(mutex_);
    reading_ = true;
    if (!closing_) StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::CancelledError("it hung up"));
    heard_ = true;
    reading_ = false;
    const bool first = !greeted_.exchange(true);
    event::Received event{self_, {}};
    if (const absl::Status fault = Stage(event); !fault.ok()) {
      const std::lock_guard lock(mutex_);
      return FailLocked(fault);
    }
    // A heartbeat is no way to stay without a Hello.
    if (!first && event.message.ByteSizeLong() == 0) return ReadNext();
    event.receipt = {nullptr, [self = self_](void*) { self->ReadNext(); }};
    if (!events_.Push(std::move(event)))
      Close(absl::UnavailableError("the server is shutting down"));
  }

  absl::Status Stage(event::Received& event) {
    RETURN_IF_ERROR(Parse(incoming_, event.message));
    v1::ClientMessage& message = event.message;
    if (message.has_sharing()) shared_memory_.OnUpdate(message.sharing());
    message.clear_sharing();
    if (message.restart()) assembler_ = {};
    message.clear_restart();
    RETURN_IF_ERROR(StageRows(event));
    if (message.contribution().has_loan()) return StageLoan(event);
    if (message.has_contribution()) {
      moved_ = true;
      if (!assembler_.started()) {
        ASSIGN_OR_RETURN(BufferPool staging, Staging());
        assembler_ = ChunkAssembler(staging.Acquire());
        finite_ = true;
        announced_from_ = staging.size();
      }
      ASSIGN_OR_RETURN(const std::span<const float> added, assembler_.Add(message.contribution()));
      finite_ &= AllFinite(added.data(), added.size());  // While they are in the cache.
      message.clear_contribution();
      const size_t begin = assembler_.suffix_begin();
      if (message.has_slots() && announced_from_ - begin >= kMinPartialElements) {
        events_.Push(
            event::Partial{self_, message.slots(), assembler_.buffer(), announced_from_ = begin});
      }
    }
    message.clear_slots();
    if (!message.outputs().empty()) {
      RETURN_IF_ERROR(Staging().status());
      // Beyond the limit, which is for the job to fail on, only the size matters.
      if (outputs_.size() <= kMaxOutputBytes) outputs_ += message.outputs();
      message.clear_outputs();
    }
    if (!message.has_trailer()) return absl::OkStatus();
    message.set_outputs(std::exchange(outputs_, {}));
    if (assembler_.started() && !assembler_.complete()) {
      return absl::FailedPreconditionError("its contribution is too short");
    }
    event.contribution = std::exchange(assembler_, {}).buffer();
    event.known_finite = finite_;
    return absl::OkStatus();
  }

  absl::Status StageRows(event::Received& event) {
    HostBuffer lent;
    if (event.message.has_row_values()) {
      ASSIGN_OR_RETURN(lent, shared_memory_.Borrow(event.message.row_values()));
    }
    for (v1::Rows& rows : *event.message.mutable_rows()) {
      moved_ = true;
      RETURN_IF_ERROR(Staging().status());
      RETURN_IF_ERROR(rows_.Add(std::move(rows), lent));
    }
    event.message.clear_rows();
    event.message.clear_row_values();
    if (event.message.has_trailer()) event.rows = rows_.Take();
    return absl::OkStatus();
  }

  absl::Status StageLoan(event::Received& event) {
    ASSIGN_OR_RETURN(BufferPool staging, Staging());
    // A lender's first push comes in chunks, whose buffer it will not need again.
    if (!std::exchange(lends_, true)) staging.Shrink();
    ASSIGN_OR_RETURN(event.contribution,
                     shared_memory_.Borrow(event.message.contribution().loan()));
    if (assembler_.started() || !event.message.has_trailer() ||
        event.contribution.size() != staging.size()) {
      return absl::FailedPreconditionError("a loan must be a whole contribution, with its trailer");
    }
    event.message.clear_contribution();
    // A lender checks what it lends. To do so again would cost a pass over memory, and the update
    // still keeps NaN out of the weights.
    event.known_finite = event.shared = true;
    return absl::OkStatus();
  }

  absl::StatusOr<BufferPool> Staging() {
    const std::lock_guard lock(mutex_);
    if (!staging_) return absl::FailedPreconditionError("it pushed before it had a seat");
    return *staging_;
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    if (writing_ && (writing_->has_weights() || writing_->has_constant() || writing_->has_pulled()))
      moved_ = true;
    writing_.reset();
    outgoing_.Clear();
    if (!ok) {
      outbox_.clear();
      CloseLocked(absl::CancelledError("it hung up"));
    }
    PumpLocked();
  }

  // No read may be waiting to tell us.
  void OnCancel() override { Close(absl::CancelledError("it hung up")); }

  void OnDone() override {
    event::Left left;
    {
      const std::lock_guard lock(mutex_);
      assembler_ = {};
      rows_ = {};
      outputs_ = std::string();
      cutter_ = {};
      shared_memory_.Close();
      left = {std::move(self_), fault_};
    }
    // The event may hold the last reference, so nothing may follow.
    BlockingQueue<Event>& events = events_;
    events.Push(std::move(left));
  }

  void FailLocked(const absl::Status& fault) {
    reading_ = true;  // It is not the server that keeps it quiet.
    if (!closing_) fault_ = fault;
    CloseLocked(fault);
  }

  void CloseLocked(const absl::Status& reason) {
    if (closing_) return;
    closing_ = ToGrpc(reason);
    std::erase_if(outbox_,
                  [&](const Outgoing& next) { return IsLoss(reason) || next.has_weights(); });
    // A peer that is frozen would never take this write, which holds on to a version.
    if (!reason.ok() && writing_ && writing_->has_weights()) context_.TryCancel();
    PumpLocked();
  }

  void AttachLocked(Outgoing& next, v1::ServerMessage& message) {
    const auto& [values, codec] = next.weights;
    if (auto loan =
            next.offset == 0 && codec.plain() ? shared_memory_.Lend(values) : std::nullopt) {
      *message.mutable_weights()->mutable_loan() = *std::move(loan);
      next.offset = values.size();
    } else if (message.leases().empty() || values.size() <= kElementsWithLeases) {
      next.offset =
          cutter_.Cut(values, next.offset, values.size(), codec, *message.mutable_weights());
    }
  }

  void PumpLocked() {
    if (writing_ || finished_) return;
    if (!outbox_.empty()) {
      Outgoing& next = outbox_.front();
      v1::ServerMessage& message = writing_.emplace(std::exchange(next.message, {}));
      if (next.has_weights()) AttachLocked(next, message);
      if (next.offset == next.weights.values.size()) outbox_.pop_front();
      if (auto update = shared_memory_.TakeUpdate())
        *message.mutable_sharing() = *std::move(update);
      outgoing_ = Serialize(message);
      StartWrite(&outgoing_);
    } else if (closing_) {
      finished_ = true;
      Finish(*closing_);
    }
  }

  grpc::CallbackServerContext& context_;  // Valid until the stream is finished.
  BlockingQueue<Event>& events_;
  std::shared_ptr<Stream> self_;  // Until gRPC is done.
  grpc::Alarm hello_alarm_;
  std::atomic<bool> greeted_ = false;
  std::atomic<bool> heard_ = false;
  std::atomic<bool> moved_ = false;
  std::atomic<bool> reading_ = false;
  SharedMemoryChannel shared_memory_;
  // Only the read in progress touches these seven.
  grpc::ByteBuffer incoming_;
  ChunkAssembler assembler_;
  RowAssembler rows_;
  std::string outputs_;
  size_t announced_from_ = 0;
  bool finite_ = true;
  bool lends_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::optional<BufferPool> staging_;
  int backlog_ = 0;
  double heartbeat_seconds_ = 0;
  std::optional<grpc::Alarm> heartbeat_alarm_;
  std::deque<Outgoing> outbox_;
  ChunkCutter cutter_;
  std::optional<v1::ServerMessage> writing_;
  grpc::ByteBuffer outgoing_;  // The bytes of writing_.
  std::optional<grpc::Status> closing_;
  absl::Status fault_;
  bool finished_ = false;
};

}  // namespace

StreamReactor* OpenStream(grpc::CallbackServerContext& context, const StreamOptions& options,
                          BlockingQueue<Event>& events) {
  const auto stream = std::make_shared<Stream>(context, options.share_memory, events);
  stream->Open(stream, options.hello_seconds);
  return stream.get();
}

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  if (Traits::Deserialize(&bytes, &message).ok()) return absl::OkStatus();
  return BadInput("the message is malformed: it is no ", message.GetTypeName());
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  Traits::Serialize(message, &bytes, &owned);
  return bytes;
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace accrual

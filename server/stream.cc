#include "server/stream.h"

#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "common/chunks.h"
#include "common/status.h"

namespace accrual {
namespace {

// gRPC's rules for a reactor: one read and one write at a time, a message untouched until its
// write is done, and exactly one Finish, with no operation started after it.
class Stream : public StreamReactor, public Link {
 public:
  Stream(grpc::CallbackServerContext& context, Mailbox<Event>& events)
      : context_(context), events_(events) {}

  void Open(std::shared_ptr<Stream> self) {
    self_ = std::move(self);
    ReadNext();
  }

  void Accept(const FloatPool& staging, int backlog) override {
    const std::lock_guard lock(mutex_);
    staging_ = staging;
    backlog_ = backlog;
  }

  void Send(v1::ServerMessage message, Floats weights) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    if (weights && std::ranges::count_if(outbox_, &Outgoing::has_weights) >= backlog_) {
      return FailLocked(absl::ResourceExhaustedError("it does not read the weights it is sent"));
    }
    outbox_.push_back({std::move(message), std::move(weights)});
    PumpLocked();
  }

  void Close(const absl::Status& reason) override {
    const std::lock_guard lock(mutex_);
    CloseLocked(reason);
  }

  bool TakeHeard() override { return heard_.exchange(false) || !reading_; }

 private:
  struct Outgoing {
    v1::ServerMessage message;
    Floats weights;
    size_t offset = 0;

    bool has_weights() const { return static_cast<bool>(weights); }
  };

  void ReadNext() {
    const std::lock_guard lock(mutex_);
    reading_ = true;
    if (!closing_) StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::CancelledError("it hung up"));
    heard_ = true;
    reading_ = false;
    event::Received event{self_, std::exchange(incoming_, {})};
    if (const absl::Status fault = Stage(event); !fault.ok()) {
      const std::lock_guard lock(mutex_);
      return FailLocked(fault);
    }
    if (event.message.ByteSizeLong() == 0) return ReadNext();
    event.receipt = {nullptr, [self = self_](void*) { self->ReadNext(); }};
    if (!events_.Push(std::move(event)))
      Close(absl::UnavailableError("the server is shutting down"));
  }

  absl::Status Stage(event::Received& event) {
    if (event.message.has_contribution()) {
      if (!assembler_.started()) {
        const std::lock_guard lock(mutex_);
        if (!staging_) return absl::FailedPreconditionError("it pushed before it had a seat");
        assembler_ = ChunkAssembler(staging_->Acquire());
      }
      RETURN_IF_ERROR(assembler_.Add(event.message.contribution()));
      event.message.clear_contribution();
    }
    if (!event.message.has_trailer()) return absl::OkStatus();
    if (assembler_.started() && !assembler_.complete()) {
      return absl::FailedPreconditionError("its contribution is too short");
    }
    event.contribution = std::exchange(assembler_, {}).buffer();
    return absl::OkStatus();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    writing_.reset();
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
      left = {std::move(self_), fault_};
    }
    // The event may hold the last reference, so nothing may follow.
    Mailbox<Event>& events = events_;
    events.Push(std::move(left));
  }

  void FailLocked(const absl::Status& fault) {
    reading_ = true;  // It is not the server that keeps it quiet.
    if (!closing_) fault_ = fault;
    CloseLocked(fault);
  }

  void CloseLocked(const absl::Status& reason) {
    if (closing_) return;
    closing_.emplace(static_cast<grpc::StatusCode>(reason.code()), std::string(reason.message()));
    std::erase_if(outbox_,
                  [&](const Outgoing& next) { return IsLoss(reason) || next.has_weights(); });
    // A peer that is frozen would never take this write, which holds on to a version.
    if (!reason.ok() && writing_ && writing_->has_weights()) context_.TryCancel();
    PumpLocked();
  }

  void PumpLocked() {
    if (writing_ || finished_) return;
    if (!outbox_.empty()) {
      Outgoing& next = outbox_.front();
      writing_ = std::exchange(next.message, {});
      if (next.weights) {
        next.offset = CutChunk(next.weights, next.offset, *writing_->mutable_weights());
      }
      if (next.offset == next.weights.size()) outbox_.pop_front();
      StartWrite(&*writing_);
    } else if (closing_) {
      finished_ = true;
      Finish(*closing_);
    }
  }

  grpc::CallbackServerContext& context_;  // Valid until the stream is finished.
  Mailbox<Event>& events_;
  std::shared_ptr<Stream> self_;  // Until gRPC is done.
  std::atomic<bool> heard_ = false;
  std::atomic<bool> reading_ = false;
  // Only the read in progress touches these two.
  v1::ClientMessage incoming_;
  ChunkAssembler assembler_;

  std::mutex mutex_;  // Guards the rest.
  std::optional<FloatPool> staging_;
  int backlog_ = 0;
  std::deque<Outgoing> outbox_;
  std::optional<v1::ServerMessage> writing_;
  std::optional<grpc::Status> closing_;
  absl::Status fault_;
  bool finished_ = false;
};

}  // namespace

StreamReactor* OpenStream(grpc::CallbackServerContext& context, Mailbox<Event>& events) {
  const auto stream = std::make_shared<Stream>(context, events);
  stream->Open(stream);
  return stream.get();
}

}  // namespace accrual

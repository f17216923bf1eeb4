#include "server/listener.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netdb.h>
#include <sys/socket.h>

#include <deque>
#include <mutex>

#include "common/chunks.h"
#include "common/files.h"
#include "common/status.h"
#include "proto/service.grpc.pb.h"

namespace accrual {
namespace {

// gRPC's rules for a reactor: one read and one write at a time, a message untouched until its
// write is done, and exactly one Finish, with no operation started after it.
class Stream : public grpc::ServerBidiReactor<v1::WorkerMessage, v1::ServerMessage>, public Link {
 public:
  Stream(FloatPool& staging, Mailbox<Event>& events) : staging_(staging), events_(events) {}

  void Open(std::shared_ptr<Stream> self) {
    self_ = std::move(self);
    StartRead(&incoming_);
  }

  void Send(v1::ServerMessage message, Floats weights) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    outbox_.push_back({std::move(message), std::move(weights)});
    PumpLocked();
  }

  void Close(const absl::Status& reason) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    closing_.emplace(static_cast<grpc::StatusCode>(reason.code()), std::string(reason.message()));
    PumpLocked();
  }

 private:
  struct Outgoing {
    v1::ServerMessage message;
    Floats weights;
    size_t offset = 0;
  };

  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? Receive() : absl::CancelledError("the worker hung up");
    if (!status.ok()) Close(status);
    const std::lock_guard lock(mutex_);
    if (!closing_) StartRead(&incoming_);
  }

  // Chunks are staged here, so the coordinator sees a contribution whole or not at all.
  absl::Status Receive() {
    Event event{.link = self_, .message = std::exchange(incoming_, {})};
    if (event.message.has_contribution()) {
      if (!assembler_.started()) assembler_ = ChunkAssembler(staging_.Acquire());
      RETURN_IF_ERROR(assembler_.Add(event.message.contribution()));
      event.message.clear_contribution();
    }
    if (event.message.has_trailer()) {
      if (assembler_.started() && !assembler_.complete()) {
        return absl::FailedPreconditionError("the trailer came before the last chunk");
      }
      event.contribution = std::exchange(assembler_, {}).buffer();
    }
    if (event.message.has_hello() || event.message.has_ready() || event.message.has_trailer()) {
      events_.Push(std::move(event));
    }
    return absl::OkStatus();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    writing_.reset();
    if (!ok && !closing_) closing_ = grpc::Status::CANCELLED;
    PumpLocked();
  }

  void OnDone() override {
    assembler_ = {};
    // The event may hold the last reference, so nothing may follow.
    Mailbox<Event>& events = events_;
    events.Push({.kind = Event::Kind::kLeft, .link = std::move(self_)});
  }

  void PumpLocked() {
    if (writing_ || finished_) return;
    if (closing_) {
      finished_ = true;
      outbox_.clear();
      Finish(*closing_);
    } else if (!outbox_.empty()) {
      Outgoing& next = outbox_.front();
      writing_ = std::exchange(next.message, {});
      if (next.weights)
        next.offset = CutChunk(next.weights, next.offset, *writing_->mutable_weights());
      if (next.offset == next.weights.size()) outbox_.pop_front();
      StartWrite(&*writing_);
    }
  }

  FloatPool& staging_;
  Mailbox<Event>& events_;
  std::shared_ptr<Stream> self_;  // Until gRPC is done.
  // Only the read in progress touches these two.
  v1::WorkerMessage incoming_;
  ChunkAssembler assembler_;

  std::mutex mutex_;  // Guards the rest.
  std::deque<Outgoing> outbox_;
  std::optional<v1::ServerMessage> writing_;
  std::optional<grpc::Status> closing_;
  bool finished_ = false;
};

class GrpcListener : public Listener, public v1::ParameterServer::CallbackService {
 public:
  GrpcListener(size_t size, Mailbox<Event>& events) : staging_(size), events_(events) {}

  ~GrpcListener() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(5));
  }

  bool Start(const Address& address) {
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : ServerSettings()) builder.AddChannelArgument(name, value);
    builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  int port() const override { return port_; }

  grpc::ServerBidiReactor<v1::WorkerMessage, v1::ServerMessage>* Work(
      grpc::CallbackServerContext*) override {
    const auto stream = std::make_shared<Stream>(staging_, events_);
    stream->Open(stream);
    return stream.get();
  }

 private:
  FloatPool staging_;
  Mailbox<Event>& events_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

// gRPC does not say why it cannot listen, and is content with one of a name's addresses.
absl::Status CheckCanBind(const Address& address) {
  const std::string host = address.host.starts_with('[')
                               ? address.host.substr(1, address.host.size() - 2)
                               : address.host;
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (error != 0) return BadInput(gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  int failure = EADDRNOTAVAIL;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const FileDescriptor probe(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (bind(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0) {
      failure = 0;
    } else if (errno == EADDRINUSE) {
      return BadInput("the port is already in use");
    } else if (failure != 0 && probe.valid()) {
      failure = errno;
    }
  }
  return failure == 0 ? absl::OkStatus() : BadInput(std::generic_category().message(failure));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listen(const Address& address, size_t size,
                                                 Mailbox<Event>& events) {
  auto listener = std::make_unique<GrpcListener>(size, events);
  const absl::Status status = CheckCanBind(address);
  if (status.ok() && listener->Start(address)) return listener;
  return BadInput("cannot listen on ", address.ToString(), ": ",
                  status.ok() ? "gRPC refused it" : status.message(),
                  "; choose another address with --listen, where port 0 picks a free one");
}

}  // namespace accrual

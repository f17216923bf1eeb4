#include "server/listener.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netdb.h>
#include <sys/socket.h>

#include "common/files.h"
#include "common/status.h"
#include "proto/service.grpc.pb.h"
#include "server/stream.h"

namespace accrual {
namespace {

class GrpcListener : public Listener, public v1::ParameterServer::CallbackService {
 public:
  explicit GrpcListener(Mailbox<Event>& events) : events_(events) {}

  ~GrpcListener() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(5));
  }

  bool Start(const Address& address, double lease_seconds) {
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : ServerSettings(lease_seconds)) {
      builder.AddChannelArgument(name, value);
    }
    builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  int port() const override { return port_; }

  StreamReactor* Work(grpc::CallbackServerContext* context) override {
    return OpenStream(*context, events_);
  }

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::StatusRequest*, v1::JobStatus* status) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    const auto finish = [reactor](const v1::JobStatus* answer) {
      reactor->Finish(answer->state().empty()
                          ? grpc::Status(grpc::StatusCode::UNAVAILABLE, "it is shutting down")
                          : grpc::Status::OK);
    };
    events_.Push(event::Asked{{status, finish}});
    return reactor;
  }

 private:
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

absl::StatusOr<std::unique_ptr<Listener>> Listen(const Address& address, double lease_seconds,
                                                 Mailbox<Event>& events) {
  auto listener = std::make_unique<GrpcListener>(events);
  const absl::Status status = CheckCanBind(address);
  if (status.ok() && listener->Start(address, lease_seconds)) return listener;
  return BadInput("cannot listen on ", address.ToString(), ": ",
                  status.ok() ? "gRPC refused it" : status.message(),
                  "; choose another address with --listen, where port 0 picks a free one");
}

}  // namespace accrual

#include "server/rpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/status.h"
#include "proto/service.grpc.pb.h"
#include "server/rpc/auth.h"
#include "server/rpc/grpc_stream.h"
#include "server/rpc/handshake_log.h"

namespace accrual {
namespace {

// Reflection takes a thread for each call.
constexpr int kMaxReflectionThreads = 16;

// Raw, so that a malformed message is told from a peer that hangs up.
using RawService = v1::ParameterServer::WithRawCallbackMethod_Work<
    v1::ParameterServer::WithRawCallbackMethod_GetStatus<v1::ParameterServer::Service>>;

class GrpcServerImpl : public GrpcServer, public RawService {
 public:
  GrpcServerImpl(const ListenOptions& options, BlockingQueue<Event>& events)
      : streams_{options.hello_seconds, options.share_memory},
        complete_status_(options.complete_status),
        handshakes_(options.credentials),
        events_(events) {}

  ~GrpcServerImpl() override {
    if (!server_) return;
    server_->GetHealthCheckService()->Shutdown();  // Tells those who watch it.
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(5));
  }

  bool Start(const Address& address, const ListenOptions& options) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    for (const auto& [name, value] :
         ServerSettings(options.lease_seconds, options.max_connections)) {
      builder.AddChannelArgument(name, value);
    }
    // gRPC would unpack a message in full before it checked its size.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxReflectionThreads));
    builder.AddListeningPort(address.ToString(), MakeServerCredentials(options.credentials),
                             &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_) return false;
    server_->GetHealthCheckService()->SetServingStatus(v1::ParameterServer::service_full_name(),
                                                       true);
    return true;
  }

  int port() const override { return port_; }

  StreamReactor* Work(grpc::CallbackServerContext* context) override {
    return OpenStream(*context, streams_, events_);
  }

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const grpc::ByteBuffer* request,
                                      grpc::ByteBuffer* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    grpc::ByteBuffer bytes = *request;
    v1::StatusRequest parsed;
    if (const absl::Status fault = Parse(bytes, parsed); !fault.ok()) {
      reactor->Finish(ToGrpc(fault));
      return reactor;
    }
    events_.Push(
        event::Asked::Then([reactor, response, complete = complete_status_](v1::JobStatus answer) {
          if (complete && !answer.state().empty()) complete(answer);
          *response = Serialize(answer);
          reactor->Finish(answer.state().empty()
                              ? grpc::Status(grpc::StatusCode::UNAVAILABLE, "it is shutting down")
                              : grpc::Status::OK);
        }));
    return reactor;
  }

 private:
  const StreamOptions streams_;
  const std::function<void(v1::JobStatus&)> complete_status_;
  HandshakeLog handshakes_;
  BlockingQueue<Event>& events_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> Listen(const ListenOptions& options,
                                                   BlockingQueue<Event>& events) {
  auto server = std::make_unique<GrpcServerImpl>(options, events);
  const absl::StatusOr<Address> address = CheckCanListen(options.address);
  if (address.ok() && server->Start(*address, options)) return server;
  return BadInput("cannot listen on ", options.address.ToString(), ": ",
                  address.ok() ? "gRPC refused it" : address.status().message(),
                  "; choose another address with --listen, where port 0 picks a free one");
}

}  // namespace accrual

#include "common/net/grpc_client.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "common/base/blocking_queue.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/net/channel.h"
#include "common/net/tls_probe.h"
#include "proto/service.grpc.pb.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;
using std::chrono::system_clock;
using namespace std::chrono_literals;

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED)
    return BadInput(status.error_message());
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// As a plain header, because gRPC's call credentials refuse to go without TLS.
grpc::ClientContext* WithToken(grpc::ClientContext& context, const Credentials& credentials) {
  if (!credentials.token.empty()) {
    context.AddMetadata(std::string(kTokenHeader), absl::StrCat(kTokenScheme, credentials.token));
  }
  return &context;
}

class GrpcConnection : public Connection {
 public:
  GrpcConnection(const std::shared_ptr<grpc::Channel>& channel, const DialOptions& options)
      : Connection(options.share_memory),
        stub_(channel),
        stream_(stub_.Work(WithToken(context_, options.credentials))),
        writer_([this] { WriteAll(); }) {}

  ~GrpcConnection() override {
    context_.TryCancel();
    outbox_.Close();
  }

  void Post(Writer writer) override { outbox_.Push(std::move(writer)); }

  void SetHeartbeat(double seconds) override {
    heartbeat_seconds_ = seconds;
    Send({});  // Wakes the writer.
  }

  bool Receive(v1::ServerMessage& message) override {
    if (!stream_->Read(&message)) return false;
    if (message.has_sharing()) shared_memory().OnUpdate(message.sharing());
    return true;
  }

  void Cancel() override { context_.TryCancel(); }

  absl::Status Finish() override {
    outbox_.Close();
    writer_.join();
    return FromGrpc(stream_->Finish());
  }

 private:
  void WriteAll() {
    const auto write = [&](v1::ClientMessage& message) {
      if (auto update = shared_memory().TakeUpdate())
        *message.mutable_sharing() = *std::move(update);
      return stream_->Write(message);
    };
    for (bool open = true; open;) {
      const std::chrono::duration<double> quiet(heartbeat_seconds_);
      const std::optional<Writer> writer =
          outbox_.PopUntil(steady_clock::now() + duration_cast<steady_clock::duration>(quiet));
      v1::ClientMessage heartbeat;
      open = !outbox_.closed() && (writer ? (*writer)(write) : write(heartbeat));
    }
    outbox_.Close();
  }

  v1::ParameterServer::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ClientMessage, v1::ServerMessage>> stream_;
  std::atomic<double> heartbeat_seconds_ = kNeverSeconds;
  BlockingQueue<Writer> outbox_;
  std::jthread writer_;
};

// A new channel for each try escapes gRPC's long back-off and its cache of names.
std::shared_ptr<grpc::Channel> NewChannel(const std::string& address,
                                          const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : ClientSettings()) arguments.SetInt(name, value);
  if (!credentials.server_name.empty()) arguments.SetSslTargetNameOverride(credentials.server_name);
  return grpc::CreateCustomChannel(
      "dns:///" + address,
      credentials.server_authority.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({credentials.server_authority, credentials.client_key,
                                  credentials.client_certificate}),
      arguments);
}

// Why a connection could not be made.
absl::Status Explain(const std::string& address, const Credentials& credentials) {
  ASSIGN_OR_RETURN(const Address parsed, ParseAddress(address));
  const absl::Status cause = ProbeTls(parsed, credentials);
  if (absl::IsInvalidArgument(cause)) return Annotate(cause, "the server at " + address);
  return NoServer(address, cause.message());
}

}  // namespace

absl::Status NoServer(const std::string& address, std::string_view cause) {
  return absl::UnavailableError(
      absl::StrCat("no server answers at ", address, cause.empty() ? "" : ": ", cause));
}

absl::StatusOr<std::unique_ptr<Connection>> Dial(const std::string& address,
                                                 const DialOptions& options,
                                                 const std::stop_token& stop) {
  return DialAny({address}, address, options, stop);
}

absl::StatusOr<std::unique_ptr<Connection>> DialAny(const std::vector<std::string>& addresses,
                                                    const std::string& explained,
                                                    const DialOptions& options,
                                                    const std::stop_token& stop) {
  constexpr auto kHeadStart = 250ms;
  const auto deadline = steady_clock::now() + std::chrono::seconds(kGreetingSeconds);
  std::vector<std::shared_ptr<grpc::Channel>> channels;
  auto next_at = steady_clock::now();
  while (!stop.stop_requested() && steady_clock::now() < deadline) {
    std::optional<std::pair<grpc::Channel*, grpc_connectivity_state>> pending;
    for (const std::shared_ptr<grpc::Channel>& channel : channels) {
      const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) return std::make_unique<GrpcConnection>(channel, options);
      if (state != GRPC_CHANNEL_TRANSIENT_FAILURE) pending = {channel.get(), state};
    }
    if (channels.size() < addresses.size() && (!pending || steady_clock::now() >= next_at)) {
      channels.push_back(NewChannel(addresses[channels.size()], options.credentials));
      next_at = steady_clock::now() + kHeadStart;
    } else if (pending) {
      pending->first->WaitForStateChange(pending->second, system_clock::now() + 20ms);
    } else {
      return explained.empty() ? NoServer(explained, "") : Explain(explained, options.credentials);
    }
  }
  return NoServer(explained, "");
}

absl::StatusOr<v1::JobStatus> FetchStatus(const std::string& address,
                                          const Credentials& credentials,
                                          std::chrono::duration<double> timeout) {
  RETURN_IF_ERROR(ParseAddress(address).status());
  grpc::ClientContext context;
  context.set_deadline(system_clock::now() + duration_cast<system_clock::duration>(timeout));
  v1::JobStatus status;
  const grpc::Status result = v1::ParameterServer::Stub(NewChannel(address, credentials))
                                  .GetStatus(WithToken(context, credentials), {}, &status);
  if (result.ok()) return status;
  absl::Status refusal = result.error_code() == grpc::StatusCode::UNAVAILABLE
                             ? Explain(address, credentials)
                             : Annotate(FromGrpc(result), "the server at " + address);
  if (absl::IsInvalidArgument(refusal)) return refusal;
  return absl::UnavailableError(absl::StrCat("no server answers at ", address, " (",
                                             result.error_message(),
                                             "); check the address and the server's --listen"));
}

}  // namespace accrual

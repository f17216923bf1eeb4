#include "common/dial.h"

#include <absl/strings/ascii.h>
#include <grpcpp/create_channel.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "common/channel.h"
#include "common/chunks.h"
#include "common/files.h"
#include "common/mailbox.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/service.grpc.pb.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;
using std::chrono::system_clock;
using namespace std::chrono_literals;

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

class GrpcConnection : public Connection {
 public:
  explicit GrpcConnection(const std::shared_ptr<grpc::Channel>& channel)
      : stub_(channel), stream_(stub_.Work(&context_)), writer_([this] { WriteAll(); }) {}

  ~GrpcConnection() override {
    context_.TryCancel();
    outbox_.Close();
  }

  void Send(v1::ClientMessage message, Floats contribution) override {
    outbox_.Push({std::move(message), std::move(contribution)});
  }

  void SetHeartbeat(double seconds) override {
    heartbeat_seconds_ = seconds;
    Send({}, {});  // Wakes the writer.
  }

  bool Receive(v1::ServerMessage& message) override { return stream_->Read(&message); }
  void Cancel() override { context_.TryCancel(); }

  absl::Status Finish() override {
    outbox_.Close();
    writer_.join();
    return FromGrpc(stream_->Finish());
  }

 private:
  struct Outgoing {
    v1::ClientMessage message;
    Floats contribution;
  };

  void WriteAll() {
    while (true) {
      const std::chrono::duration<double> quiet(heartbeat_seconds_);
      Outgoing next =
          outbox_.PopUntil(steady_clock::now() + duration_cast<steady_clock::duration>(quiet))
              .value_or(Outgoing{});
      if (outbox_.closed() || !Write(next)) break;
    }
    outbox_.Close();
  }

  // The message rides with the last chunk, so a small model costs one write.
  bool Write(Outgoing& next) {
    for (size_t offset = 0; next.contribution;) {
      v1::ClientMessage part;
      offset = CutChunk(next.contribution, offset, *part.mutable_contribution());
      if (offset == next.contribution.size()) {
        next.message.mutable_contribution()->Swap(part.mutable_contribution());
        break;
      }
      if (!stream_->Write(part)) return false;
    }
    return stream_->Write(next.message);
  }

  v1::ParameterServer::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ClientMessage, v1::ServerMessage>> stream_;
  std::atomic<double> heartbeat_seconds_ = 3600;
  Mailbox<Outgoing> outbox_;
  std::jthread writer_;
};

// Empty while the address file is missing or blank.
absl::StatusOr<std::string> FindAddress(const ServerLocation& location) {
  if (location.address_file.empty()) {
    RETURN_IF_ERROR(ParseAddress(location.address).status());
    return location.address;
  }
  std::error_code ignored;
  if (!std::filesystem::exists(location.address_file, ignored)) return "";
  ASSIGN_OR_RETURN(std::string text, ReadFile(location.address_file, 1024));
  absl::StripAsciiWhitespace(&text);
  if (!text.empty()) {
    RETURN_IF_ERROR(Annotate(ParseAddress(text).status(), location.address_file.string()));
  }
  return text;
}

// A new channel for each try escapes gRPC's long back-off and its cache of names.
std::shared_ptr<grpc::Channel> NewChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : ClientSettings()) arguments.SetInt(name, value);
  return grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Dial(const std::string& address,
                                                 const std::stop_token& stop) {
  const std::shared_ptr<grpc::Channel> channel = NewChannel(address);
  const auto deadline = steady_clock::now() + 10s;
  while (!stop.stop_requested() && steady_clock::now() < deadline) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return std::make_unique<GrpcConnection>(channel);
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) break;
    channel->WaitForStateChange(state, system_clock::now() + 100ms);
  }
  return absl::UnavailableError("no server answers at " + address);
}

absl::StatusOr<std::unique_ptr<Connection>> Redialer::Next(const std::stop_token& stop) {
  const std::string place = location_.address_file.empty()
                                ? location_.address
                                : "the address in " + location_.address_file.string();
  while (true) {
    if (pause_ > 0ms && steady_clock::now() - since_ > patience_) {
      return absl::DeadlineExceededError(absl::StrCat(
          "found no server at ", place, " within ", FormatDuration(patience_.count()),
          "; check the address and the server's --listen, or raise --connect-timeout"));
    }
    std::this_thread::sleep_for(std::exchange(pause_, std::min(pause_ * 2 + 10ms, 250ms)));
    if (stop.stop_requested()) return absl::CancelledError("interrupted");
    ASSIGN_OR_RETURN(const std::string address, FindAddress(location_));
    if (!address.empty()) {
      if (auto connection = Dial(address, stop); connection.ok()) return connection;
    }
    if (!std::exchange(said_waiting_, true)) {
      spdlog::info("waiting up to {} for the server at {}", FormatDuration(patience_.count()),
                   Printable(place));
    }
  }
}

void Redialer::Renew() {
  since_ = steady_clock::now();
  pause_ = 0ms;
  said_waiting_ = false;
}

absl::StatusOr<v1::JobStatus> FetchStatus(const std::string& address,
                                          std::chrono::duration<double> timeout) {
  RETURN_IF_ERROR(ParseAddress(address).status());
  grpc::ClientContext context;
  context.set_deadline(system_clock::now() + duration_cast<system_clock::duration>(timeout));
  v1::JobStatus status;
  const grpc::Status result =
      v1::ParameterServer::Stub(NewChannel(address)).GetStatus(&context, {}, &status);
  if (result.ok()) return status;
  return absl::UnavailableError(absl::StrCat("no server answers at ", address, " (",
                                             result.error_message(),
                                             "); check the address and the server's --listen"));
}

}  // namespace accrual

#include "worker/connection.h"

#include <absl/strings/ascii.h>
#include <grpcpp/create_channel.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

#include "common/channel.h"
#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/service.grpc.pb.h"

namespace accrual {
namespace {

using std::chrono::system_clock;
using namespace std::chrono_literals;

class GrpcConnection : public Connection {
 public:
  explicit GrpcConnection(const std::shared_ptr<grpc::Channel>& channel)
      : stub_(channel), stream_(stub_.Work(&context_)) {}

  bool Send(const v1::WorkerMessage& message) override { return stream_->Write(message); }
  bool Receive(v1::ServerMessage& message) override { return stream_->Read(&message); }
  void Cancel() override { context_.TryCancel(); }

  absl::Status Finish() override {
    const grpc::Status status = stream_->Finish();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

 private:
  v1::ParameterServer::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::ServerMessage>> stream_;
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
std::shared_ptr<grpc::Channel> TryToConnect(const std::string& address,
                                            system_clock::time_point deadline) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : ClientSettings()) arguments.SetInt(name, value);
  auto channel =
      grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(), arguments);
  while (true) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return channel;
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE || !channel->WaitForStateChange(state, deadline)) {
      return nullptr;
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Connect(const ServerLocation& location,
                                                    std::chrono::duration<double> patience) {
  const std::string place = location.address_file.empty()
                                ? location.address
                                : "the address in " + location.address_file.string();
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::milliseconds pause = 0ms;; pause = std::min(pause * 2 + 10ms, 250ms)) {
    ASSIGN_OR_RETURN(const std::string address, FindAddress(location));
    if (!address.empty()) {
      if (const auto channel = TryToConnect(address, system_clock::now() + 10s)) {
        return std::make_unique<GrpcConnection>(channel);
      }
    }
    if (std::chrono::steady_clock::now() - start > patience) {
      return absl::DeadlineExceededError(absl::StrCat(
          "found no server at ", place, " within ", FormatDuration(patience.count()),
          "; check the address and the server's --listen, or raise --connect-timeout"));
    }
    if (pause == 0ms) {
      spdlog::info("waiting up to {} for the server at {}", FormatDuration(patience.count()),
                   Printable(place));
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace accrual

#include "common/dial.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <grpcpp/create_channel.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <thread>

#include "common/address.h"
#include "common/channel.h"
#include "common/chunks.h"
#include "common/diagnosis.h"
#include "common/files.h"
#include "common/loans.h"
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
      : loans_(Loans::End::kDialler, options.share_memory),
        stub_(channel),
        stream_(stub_.Work(WithToken(context_, options.credentials))),
        writer_([this] { WriteAll(); }) {}

  ~GrpcConnection() override {
    context_.TryCancel();
    outbox_.Close();
  }

  void Send(v1::ClientMessage message, Floats contribution) override {
    if (contribution) ++backlog_;
    outbox_.Push({std::move(message), std::move(contribution)});
  }

  void SendAhead(const Floats& contribution, size_t begin) override {
    if (!codec_.plain() || !loans_.CanLend(contribution)) outbox_.Push({{}, contribution, begin});
  }

  void AwaitUnsent(int most) override {
    for (int backlog = backlog_; backlog > most; backlog = backlog_) backlog_.wait(backlog);
  }

  void SetCodec(const Codec& codec) override { codec_ = codec; }

  void SetHeartbeat(double seconds) override {
    heartbeat_seconds_ = seconds;
    Send({}, {});  // Wakes the writer.
  }

  bool Receive(v1::ServerMessage& message) override {
    if (!stream_->Read(&message)) return false;
    if (message.has_sharing()) loans_.OnNews(message.sharing());
    return true;
  }

  bool SharesMemory() override { return codec_.plain() && loans_.peer_accepts(); }
  absl::StatusOr<Floats> Borrow(const v1::Loan& loan) override { return loans_.Borrow(loan); }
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
    std::optional<size_t> ahead_from = {};
  };

  void WriteAll() {
    while (true) {
      const std::chrono::duration<double> quiet(heartbeat_seconds_);
      Outgoing next =
          outbox_.PopUntil(steady_clock::now() + duration_cast<steady_clock::duration>(quiet))
              .value_or(Outgoing{});
      if (outbox_.closed() ||
          !(next.ahead_from ? WriteAhead(next.contribution, *next.ahead_from) : WriteRest(next)))
        break;
      if (next.contribution && !next.ahead_from) {
        --backlog_;
        backlog_.notify_all();
      }
    }
    outbox_.Close();
    backlog_ = std::numeric_limits<int>::min();
    backlog_.notify_all();
  }

  // Back to front, as the backward pass makes them.
  bool WriteAhead(const Floats& contribution, size_t begin) {
    for (size_t end = unsent_.value_or(contribution.size()); end > begin;) {
      const size_t first = end > codec_.plain_end ? std::max(begin, codec_.plain_end) : begin;
      const size_t offset = first + (end - first - 1) / kChunkElements * kChunkElements;
      v1::ClientMessage part;
      cutter_.Cut(contribution, offset, end, codec_, *part.mutable_contribution());
      if (!Write(part)) return false;
      unsent_ = end = offset;
    }
    return true;
  }

  // The message rides with the last chunk, so a small model costs one write.
  bool WriteRest(Outgoing& next) {
    if (!next.contribution) return Write(next.message);
    const std::optional<size_t> unsent = std::exchange(unsent_, std::nullopt);
    if (unsent == 0) return Write(next.message);
    v1::Chunk& last = *next.message.mutable_contribution();
    if (auto loan = unsent || !codec_.plain() ? std::nullopt : loans_.Lend(next.contribution)) {
      *last.mutable_loan() = *std::move(loan);
      return Write(next.message);
    }
    const size_t end = unsent.value_or(next.contribution.size());
    for (size_t offset = 0;
         (offset = cutter_.Cut(next.contribution, offset, end, codec_, last)) < end;) {
      v1::ClientMessage part;
      part.mutable_contribution()->Swap(&last);
      if (!Write(part)) return false;
    }
    return Write(next.message);
  }

  bool Write(v1::ClientMessage& message) {
    if (std::optional<v1::Sharing> news = loans_.TakeNews())
      *message.mutable_sharing() = *std::move(news);
    return stream_->Write(message);
  }

  Loans loans_;
  Codec codec_;
  // These two are the writer's.
  ChunkCutter cutter_;
  std::optional<size_t> unsent_;  // How many elements, once a contribution's end has gone ahead.
  v1::ParameterServer::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ClientMessage, v1::ServerMessage>> stream_;
  std::atomic<double> heartbeat_seconds_ = kNeverSeconds;
  std::atomic<int> backlog_ = 0;  // Of contributions; far below 0 once the writer has ended.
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

absl::Status NoServer(const std::string& address, std::string_view cause) {
  return absl::UnavailableError(
      absl::StrCat("no server answers at ", address, cause.empty() ? "" : ": ", cause));
}

// Why a connection could not be made.
absl::Status Explain(const std::string& address, const Credentials& credentials) {
  ASSIGN_OR_RETURN(const Address parsed, ParseAddress(address));
  const absl::Status cause = Diagnose(parsed, credentials);
  if (absl::IsInvalidArgument(cause)) return Annotate(cause, "the server at " + address);
  return NoServer(address, cause.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Dial(const std::string& address,
                                                 const DialOptions& options,
                                                 const std::stop_token& stop) {
  const Credentials& credentials = options.credentials;
  const std::shared_ptr<grpc::Channel> channel = NewChannel(address, credentials);
  const auto deadline = steady_clock::now() + std::chrono::seconds(kGreetingSeconds);
  while (!stop.stop_requested() && steady_clock::now() < deadline) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return std::make_unique<GrpcConnection>(channel, options);
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) return Explain(address, credentials);
    channel->WaitForStateChange(state, system_clock::now() + 100ms);
  }
  return NoServer(address, "");
}

absl::StatusOr<std::unique_ptr<Connection>> Redialer::Next(const std::stop_token& stop) {
  const std::string place = location_.address_file.empty()
                                ? location_.address
                                : "the address in " + location_.address_file.string();
  std::string cause;
  while (true) {
    if (pause_ > 0ms && steady_clock::now() - since_ > patience_) {
      return absl::DeadlineExceededError(absl::StrCat(
          "found no server at ", place, " within ", FormatDuration(patience_.count()), cause,
          "; check the address and the server's --listen, or raise --connect-timeout"));
    }
    std::this_thread::sleep_for(std::exchange(pause_, std::min(pause_ * 2 + 10ms, 250ms)));
    if (stop.stop_requested()) return absl::CancelledError("interrupted");
    ASSIGN_OR_RETURN(const std::string address, FindAddress(location_));
    if (!address.empty()) {
      auto connection = Dial(address, options_, stop);
      if (!absl::IsUnavailable(connection.status())) return connection;
      cause = absl::StripPrefix(connection.status().message(), NoServer(address, "").message());
    }
    if (!std::exchange(said_waiting_, true)) {
      spdlog::info("waiting up to {} for the server at {}", FormatDuration(patience_.count()),
                   Printable(place + cause));
    }
  }
}

void Redialer::Renew() {
  since_ = steady_clock::now();
  pause_ = 0ms;
  said_waiting_ = false;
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

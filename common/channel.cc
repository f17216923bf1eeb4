#include "common/channel.h"

#include <absl/strings/numbers.h>
#include <grpc/impl/channel_arg_names.h>

#include <algorithm>

#include "common/status.h"

namespace accrual {
namespace {

constexpr int kPingEveryMs = 5'000;
constexpr int kPingTimeoutMs = 15'000;

// Pings notice a peer that is frozen or cut off, however long a local pass keeps a stream quiet.
ChannelSettings WithKeepalive(int timeout_ms, ChannelSettings settings) {
  settings.insert(settings.end(), {{GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs},
                                   {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, timeout_ms},
                                   {"grpc.http2.ping_timeout_ms", timeout_ms},
                                   {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
                                   {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0}});
  return settings;
}

}  // namespace

ChannelSettings ServerSettings(double lease_seconds) {
  const int timeout_ms = std::max(kPingTimeoutMs, static_cast<int>(1000 * lease_seconds));
  return WithKeepalive(timeout_ms, {
                                       {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
                                       // Or two servers would share a port in silence.
                                       {GRPC_ARG_ALLOW_REUSEPORT, 0},
                                   });
}

ChannelSettings ClientSettings() {
  return WithKeepalive(kPingTimeoutMs, {
                                           // A lease lists its rows, which can be millions.
                                           {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1},
                                           // http_proxy would apply even to loopback.
                                           {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
                                           {GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1},
                                           // Retries would keep every sent chunk for replay.
                                           {GRPC_ARG_ENABLE_RETRIES, 0},
                                       });
}

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  Address address;
  const size_t colon = text.rfind(':');
  const std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (colon == std::string_view::npos || host.empty() ||
      (!bracketed && host.find_first_of(":/ ") != std::string_view::npos) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return BadInput("'", text, "' is not an address; write HOST:PORT, as in 127.0.0.1:7070");
  }
  address.host = host;
  return address;
}

}  // namespace accrual

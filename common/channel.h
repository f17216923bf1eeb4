// gRPC settings that both ends must agree on.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace accrual {

using ChannelSettings = std::vector<std::pair<std::string, int>>;

// A server outwaits the lease, by which it judges a worker itself.
ChannelSettings ServerSettings(double lease_seconds);
ChannelSettings ClientSettings();

struct Address {
  std::string host;
  int port = 0;

  std::string ToString() const { return host + ":" + std::to_string(port); }
};

// Reads HOST:PORT or [IPV6]:PORT.
absl::StatusOr<Address> ParseAddress(std::string_view text);

}  // namespace accrual

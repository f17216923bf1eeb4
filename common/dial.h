// The gRPC side of all that dials a server: workers, followers and `status`.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>

#include "common/connection.h"
#include "proto/status.pb.h"

namespace accrual {

// Where a server is to be found: exactly one of the two.
struct ServerLocation {
  std::string address;
  std::filesystem::path address_file;
};

// One attempt, which looks the name up afresh.
absl::StatusOr<std::unique_ptr<Connection>> Dial(const std::string& address,
                                                 const std::stop_token& stop);

// Dials a server again and again, until `patience` has passed without a sign of it.
class Redialer {
 public:
  Redialer(ServerLocation location, std::chrono::duration<double> patience)
      : location_(std::move(location)), patience_(patience) {}

  // kCancelled once `stop` is requested.
  absl::StatusOr<std::unique_ptr<Connection>> Next(const std::stop_token& stop);
  // The last connection, which has just ended, was of use: the patience starts over.
  void Renew();

 private:
  const ServerLocation location_;
  const std::chrono::duration<double> patience_;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::chrono::milliseconds pause_{0};
  bool said_waiting_ = false;
};

absl::StatusOr<v1::JobStatus> FetchStatus(const std::string& address,
                                          std::chrono::duration<double> timeout);

}  // namespace accrual

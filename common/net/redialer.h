// How workers and servers find the server that they work for, again and again.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "common/net/grpc_client.h"

namespace accrual {

// Where a server is to be found: at most one of the two.
struct ServerLocation {
  std::string address;  // Or several, with commas, any of which may be its standby's.
  std::filesystem::path address_file;
};

absl::StatusOr<std::vector<std::string>> SplitAddresses(std::string_view text);

// The addresses at which the server was said to be, the latest first. Threads may share it.
class LearnedAddresses {
 public:
  void Prefer(const std::string& address);
  std::vector<std::string> Get() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> addresses_;
};

// Dials a server again and again, until `patience` has passed without a sign of it.
class Redialer {
 public:
  static constexpr std::chrono::duration<double> kForEver{1e12};

  Redialer(ServerLocation location, std::chrono::duration<double> patience,
           DialOptions options = {})
      : location_(std::move(location)), patience_(patience), options_(std::move(options)) {}

  // These are tried before its location.
  const std::shared_ptr<LearnedAddresses>& learned() const { return learned_; }
  const DialOptions& options() const { return options_; }

  // kCancelled once `stop` is requested.
  absl::StatusOr<std::unique_ptr<Connection>> Next(const std::stop_token& stop);
  // The last connection, which has just ended, was of use: the patience starts over.
  void Renew();

 private:
  std::vector<std::string> InOrder(const std::vector<std::string>& given);

  const ServerLocation location_;
  const std::chrono::duration<double> patience_;
  const DialOptions options_;
  std::shared_ptr<LearnedAddresses> learned_ = std::make_shared<LearnedAddresses>();
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::chrono::milliseconds pause_{0};
  bool said_waiting_ = false;
  std::string first_;   // The best address at the last try,
  size_t useless_ = 0;  // and the connections since then that came to nothing.
};

// Keeps a stream to the standby of shard 0, and ends the connection to its primary as soon as that
// standby has taken over. A primary that is frozen or cut off would not end it.
class StandbyWatch {
 public:
  // Both must outlive it.
  StandbyWatch(const Redialer& redialer, Connection& primary)
      : redialer_(redialer), primary_(primary) {}

  void OnLeaders(const v1::Leaders& leaders);

 private:
  void Watch(const std::string& standby, const std::stop_token& stop) const;

  const Redialer& redialer_;
  Connection& primary_;
  std::string standby_;
  std::jthread thread_;
};

}  // namespace accrual

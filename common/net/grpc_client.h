// The gRPC side of all that dials a server: workers, followers and `status`.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "common/net/connection.h"
#include "common/net/credentials.h"
#include "proto/status.pb.h"

namespace accrual {

struct DialOptions {
  Credentials credentials = {};
  // Whether tensors may go through shared memory, if the server turns out to be on this host.
  bool share_memory = false;
};

// One attempt, which looks the name up afresh. kUnavailable if another may succeed.
absl::StatusOr<std::unique_ptr<Connection>> Dial(const std::string& address,
                                                 const DialOptions& options,
                                                 const std::stop_token& stop);

// The same for the first of several that answers. Each has a head start on the next. If none does,
// the error gives the cause for `explained`, unless that is empty.
absl::StatusOr<std::unique_ptr<Connection>> DialAny(const std::vector<std::string>& addresses,
                                                    const std::string& explained,
                                                    const DialOptions& options,
                                                    const std::stop_token& stop);

absl::Status NoServer(const std::string& address, std::string_view cause);

absl::StatusOr<v1::JobStatus> FetchStatus(const std::string& address,
                                          const Credentials& credentials,
                                          std::chrono::duration<double> timeout);

}  // namespace accrual

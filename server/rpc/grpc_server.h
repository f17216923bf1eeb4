#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/base/blocking_queue.h"
#include "common/net/address.h"
#include "common/net/channel.h"
#include "common/net/credentials.h"
#include "server/event.h"

namespace accrual {

struct ListenOptions {
  Address address;
  Credentials credentials = {};
  double lease_seconds = 10;
  int max_connections = kDefaultMaxConnections;
  bool share_memory = true;
  double hello_seconds = kGreetingSeconds;
  // Adds what no state machine knows, on the thread that runs those.
  std::function<void(v1::JobStatus&)> complete_status = {};
};

// The gRPC side of the server: turns streams and status requests into events.
class GrpcServer {
 public:
  // Gives the streams a few seconds to end, and then cancels them.
  virtual ~GrpcServer() = default;

  virtual int port() const = 0;
};

// `events` must outlive the server, and be closed before that is destroyed.
absl::StatusOr<std::unique_ptr<GrpcServer>> Listen(const ListenOptions& options,
                                                   BlockingQueue<Event>& events);

}  // namespace accrual

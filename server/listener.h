#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "common/channel.h"
#include "common/mailbox.h"
#include "server/event.h"

namespace accrual {

// The gRPC side of the server: turns streams and questions into events.
class Listener {
 public:
  // Gives the streams a moment to end, and then cuts them.
  virtual ~Listener() = default;

  virtual int port() const = 0;
};

// `events` must outlive the listener, and be closed before it goes.
absl::StatusOr<std::unique_ptr<Listener>> Listen(const Address& address, double lease_seconds,
                                                 Mailbox<Event>& events);

}  // namespace accrual

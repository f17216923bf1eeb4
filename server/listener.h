#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "common/channel.h"
#include "common/mailbox.h"
#include "server/link.h"

namespace accrual {

// The gRPC side of the server: turns workers' streams into events.
class Listener {
 public:
  // Gives the streams a moment to end, and then cuts them.
  virtual ~Listener() = default;

  virtual int port() const = 0;
};

// Contributions have `size` elements. `events` must outlive the listener.
absl::StatusOr<std::unique_ptr<Listener>> Listen(const Address& address, size_t size,
                                                 Mailbox<Event>& events);

}  // namespace accrual

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/address.h"
#include "common/mailbox.h"
#include "server/event.h"
#include "server/monitoring/chronicle.h"

namespace accrual {

// Serves the live page, the metrics and the health path over HTTP. It can only ask and read.
class Monitor {
 public:
  virtual ~Monitor() = default;

  virtual int port() const = 0;
  // Of the page, with its key.
  virtual std::string url() const = 0;
};

// The page needs `key`, except from this host. `events` and `chronicle` must outlive the monitor.
absl::StatusOr<std::unique_ptr<Monitor>> StartMonitor(const Address& address,
                                                      const std::string& key,
                                                      Mailbox<Event>& events,
                                                      const Chronicle& chronicle);

}  // namespace accrual

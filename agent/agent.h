// The process through which a PyTorch script is a worker. It speaks the protocol, and the script
// computes in memory that both map.
//
// Where the server is on another host, all scripts of this one move to the first agent, as its
// lanes. It adds their slots, so the link carries one pull and one push for them all.
#pragma once

#include <absl/status/status.h>

#include <functional>

#include "common/base/files.h"
#include "common/net/redialer.h"

namespace accrual {

struct AgentOptions {
  ServerLocation server;
  DialOptions dial;
  std::chrono::duration<double> connect_timeout;
  // The code with which a script is to exit after that error.
  std::function<int(const absl::Status&)> exit_code;
};

// Works until the job has ended, or the script at `socket` has gone. It tells its scripts of any
// error.
void RunAgent(FileDescriptor socket, const AgentOptions& options);

}  // namespace accrual

// The flags by which `worker` and `agent` reach their server.
#pragma once

#include <absl/status/statusor.h>

#include <CLI/CLI.hpp>
#include <string>

#include "cli/flags/credential_flags.h"
#include "common/net/redialer.h"

namespace accrual {

struct ClientFlags {
  ServerLocation server;
  CredentialFlags credentials;
  std::string transport = "auto";
  double connect_timeout = 600;
  int job_over_code = 1;
  int no_server_code = 1;

  void AddTo(CLI::App& app);

  // Also checks that a server is named.
  absl::StatusOr<DialOptions> LoadDialOptions() const;
  // For what RunClient has returned.
  int ExitCode(const absl::Status& status) const;
};

}  // namespace accrual

#include "cli/flags/client_flags.h"

#include "cli/flags/device_flags.h"
#include "common/base/status.h"
#include "launcher/exit_code.h"

namespace accrual {

void ClientFlags::AddTo(CLI::App& app) {
  CLI::Option* address = app.add_option("--server", server.address,
                                        "The server's address; its standby's may follow a comma")
                             ->type_name("HOST:PORT");
  app.add_option("--server-file", server.address_file, "The server's --address-file")
      ->type_name("FILE")
      ->excludes(address);
  AddTransportFlag(app, transport);
  app.add_option("--connect-timeout", connect_timeout, "How long to wait for the server, each time")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""))
      ->capture_default_str();
  app.add_option("--job-over-code", job_over_code,
                 "Its exit code when the job has failed, so that no retry can help")
      ->check(CLI::Range(1, 255))
      ->capture_default_str();
  app.add_option("--no-server-code", no_server_code, "Its exit code after --connect-timeout")
      ->check(CLI::Range(1, 255))
      ->capture_default_str();
  credentials.AddClientTo(app);
}

absl::StatusOr<DialOptions> ClientFlags::LoadDialOptions() const {
  if (server.address.empty() == server.address_file.empty()) {
    return BadInput("give either --server HOST:PORT or --server-file FILE");
  }
  ASSIGN_OR_RETURN(Credentials loaded, LoadClientCredentials(credentials));
  return DialOptions{std::move(loaded), transport == "auto"};
}

int ClientFlags::ExitCode(const absl::Status& status) const {
  if (absl::IsAborted(status)) return job_over_code;
  if (absl::IsPermissionDenied(status)) return kExitFaulty;
  return absl::IsDeadlineExceeded(status) ? no_server_code : ExitCodeOf(status);
}

}  // namespace accrual

#include "cli/flags/server_flags.h"

#include "cli/flags/device_flags.h"
#include "common/base/host.h"
#include "common/base/size.h"
#include "common/base/status.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

template <typename Seconds>
CLI::Option* AddSecondsFlag(CLI::App& app, const char* name, Seconds& value, const char* help) {
  return app.add_option(name, value, help)
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""));
}

}  // namespace

void ServerFlags::AddTo(CLI::App& app) {
  job.AddTo(app, /*needs_path=*/false);
  serving.AddTo(app);
  app.add_option("--listen", listen,
                 "Port 0 picks a free one (default: its own of the peers, or 127.0.0.1:7070)")
      ->type_name("HOST:PORT");
  app.add_option("--advertise", advertise,
                 "Where others reach it (default: its own of the peers, or where it listens)")
      ->type_name("HOST:PORT");
  app.add_option("--standby-for", standby_for, "Keeps a copy of that server's shard, to take over")
      ->type_name("HOST:PORT")
      ->excludes("--overwrite");
  app.add_option("--address-file", address_file, "Where to write the address for workers")
      ->type_name("FILE");
  app.add_option("--shard", shard, "This server's place among the peers, from 0")
      ->check(CLI::NonNegativeNumber.description(""));
  app.add_option("--peers", peers, "The addresses of all shards, in order")
      ->type_name("ADDR,ADDR,...")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--min-workers", min_workers, "Waits for this many before it starts")
      ->check(CLI::Range(1, 65536))
      ->capture_default_str();
  AddSecondsFlag(app, "--worker-timeout", worker_timeout, "Gives up after so long with no worker");
  AddSecondsFlag(app, "--connect-timeout", connect_timeout,
                 "How long to wait for other shards, and for its own name")
      ->capture_default_str();
  AddSecondsFlag(app, "--linger", linger, "How long it tells late workers that the job has ended")
      ->capture_default_str();
  AddSecondsFlag(app, "--lock-timeout", lock_timeout,
                 "How long to wait for a server that holds the folder")
      ->capture_default_str();
  credentials.AddServerTo(app);
  app.add_option("--max-connections", max_connections, "Refuses connections beyond this many")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  app.add_flag("--supervised", supervised)->group("");
  app.add_flag("--until-eof", until_eof)->group("");
  app.add_option("--news-descriptor", supervisor_fd)->group("");
}

absl::StatusOr<Address> ServerFlags::ListenAddress() const {
  for (const std::string& peer : peers) {
    RETURN_IF_ERROR(Annotate(ParseAddress(peer).status(), "--peers"));
  }
  if (shard.has_value() == peers.empty() || index() >= shards() || shards() > kMaxShards) {
    return BadInput("give --peers with the addresses of all shards (at most ", kMaxShards,
                    "), and --shard with this one's place among them, from 0");
  }
  if (!advertise.empty())
    RETURN_IF_ERROR(Annotate(ParseAddress(advertise).status(), "--advertise"));
  if (!standby_for.empty()) {
    ASSIGN_OR_RETURN(const Address primary, Annotate(ParseAddress(standby_for), "--standby-for"));
    if (listen.empty() && advertise.empty() && !IsLoopbackHost(primary.BareHost()))
      return BadInput("workers must reach a standby too; add --listen, as in '[::]:7070'");
  }
  if (!listen.empty()) return Annotate(ParseAddress(listen), "--listen");
  if (!standby_for.empty()) return ParseAddress(advertise.empty() ? "127.0.0.1:0" : advertise);
  return ParseAddress(peers.empty() ? "127.0.0.1:7070" : peers[index()]);
}

absl::StatusOr<Address> ServerFlags::OwnAddress() const {
  if (!advertise.empty()) return ParseAddress(advertise);
  return standby_for.empty() && !peers.empty() ? ParseAddress(peers[index()]) : ListenAddress();
}

absl::StatusOr<size_t> ServingFlags::TableMemory(double default_share) const {
  if (!table_memory.empty()) return ParseSize("--table-memory", table_memory);
  // Shard 0 holds up to five copies of a file while it writes the tables out.
  constexpr double kForOutput = 320 << 20;
  const double share = default_share * static_cast<double>(UsableMemory());
  return static_cast<size_t>(std::max(share - kForOutput, share / 4));
}

void ServingFlags::AddTo(CLI::App& app) {
  app.add_option("--out", out, "The output folder, or s3://BUCKET/FOLDER (default: runs/NAME)")
      ->type_name("DIR");
  app.add_flag("--overwrite", overwrite, "Replaces the run in the output folder");
  app.add_option("--resume-from", resume_from, "Starts a new folder from that run's checkpoint")
      ->type_name("DIR");
  AddBucketFlags(app, bucket);
  app.add_option("--lease", lease_seconds, "How long a silent worker keeps its work")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.5, 86400.0).description(""))
      ->capture_default_str();
  AddSecondsFlag(app, "--hang-timeout", hang_timeout,
                 "How long work may stand still before its worker is replaced; 0 is for ever")
      ->capture_default_str();
  app.add_option("--table-memory", table_memory,
                 "For each server's tables, as in 48G (default: most of the host's or container's)")
      ->type_name("SIZE");
  AddTransportFlag(app, transport);
  app.add_option("--trace", trace, "Writes a timeline that Perfetto opens")->type_name("FILE");
  app.add_option("--monitor", monitor, "Serves a live page, /metrics and /healthz there")
      ->type_name("HOST:PORT");
}

}  // namespace accrual

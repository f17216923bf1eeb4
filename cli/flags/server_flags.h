#pragma once

#include <absl/status/statusor.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/bucket_flags.h"
#include "cli/flags/credential_flags.h"
#include "cli/flags/job_flags.h"
#include "common/net/address.h"
#include "common/net/channel.h"

namespace accrual {

// The flags that `train` also has, and passes on to `server`.
struct ServingFlags {
  std::filesystem::path out;
  bool overwrite = false;
  std::filesystem::path resume_from;
  BucketOptions bucket;
  double lease_seconds = 10;
  double hang_timeout = 180;
  std::string monitor;
  std::string transport = "auto";
  std::filesystem::path trace;
  std::string table_memory;

  void AddTo(CLI::App& app);
  // In bytes. By default, the tables get about that share of the usable memory.
  absl::StatusOr<size_t> TableMemory(double default_share) const;
};

struct ServerFlags {
  JobFlags job;
  ServingFlags serving;
  CredentialFlags credentials;
  std::string listen;
  std::string advertise;
  std::string standby_for;
  int max_connections = kDefaultMaxConnections;
  std::filesystem::path address_file;
  std::optional<int> shard;
  std::vector<std::string> peers;
  int min_workers = 1;
  double linger = 2;
  double connect_timeout = 600;
  double lock_timeout = 0;
  std::optional<double> worker_timeout;
  // Set by `train`, which gives the default number of slots, and tells the user of the job's end.
  bool supervised = false;
  int supervisor_fd = -1;
  // Set by a script that runs alone: the end of standard input is an interruption.
  bool until_eof = false;

  void AddTo(CLI::App& app);

  int index() const { return shard.value_or(0); }
  int shards() const { return std::max(1, static_cast<int>(peers.size())); }
  // Also checks the shard and the peers.
  absl::StatusOr<Address> ListenAddress() const;
  // Where others reach it. It may have a wildcard host, or the port 0.
  absl::StatusOr<Address> OwnAddress() const;
};

inline std::filesystem::path DefaultFolder(const v1::Job& job) {
  return std::filesystem::path("runs") / job.name();
}

}  // namespace accrual

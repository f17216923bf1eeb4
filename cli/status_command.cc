#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/flags/credential_flags.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/grpc_client.h"
#include "server/monitoring/status_json.h"
#include "server/output/progress.h"

namespace accrual {
namespace {

struct Flags {
  std::string address;
  CredentialFlags credentials;
  bool json = false;
  double timeout = 10;
};

// As in "0-3, 6".
std::string FormatSlots(const v1::JobStatus::Worker& worker) {
  std::vector<std::string> runs;
  for (int first = 0, end = 1; first < worker.slots_size(); first = end++) {
    while (end < worker.slots_size() && worker.slots(end) == worker.slots(end - 1) + 1) ++end;
    runs.push_back(absl::StrCat(worker.slots(first)));
    if (end - first > 1) absl::StrAppend(&runs.back(), "-", worker.slots(end - 1));
  }
  return runs.empty() ? "-" : absl::StrJoin(runs, ", ");
}

std::string FormatWorkers(const v1::JobStatus& status) {
  std::vector<std::vector<std::string>> rows = {
      {"worker", "name", "lanes", "examples/s", "slots", "last contact"}};
  for (const v1::JobStatus::Worker& worker : status.workers()) {
    const double speed = worker.examples_per_second();
    rows.push_back({absl::StrCat(worker.id()), Printable(worker.name()),
                    worker.lanes() > 0 ? absl::StrCat(worker.lanes()) : "not ready",
                    speed > 0 ? FormatCount(std::llround(speed)) : "-", FormatSlots(worker),
                    absl::StrFormat("%.1fs ago", worker.seconds_since_contact())});
    if (worker.seconds_stalled() > 0) {
      absl::StrAppend(&rows.back().back(), ", stalled for ",
                      FormatDuration(worker.seconds_stalled()));
    }
  }
  return status.workers().empty() ? "no workers\n" : FormatTable(rows);
}

std::string ToText(const v1::JobStatus& status) {
  std::string text = absl::StrCat(Printable(status.name()), ": ", Printable(status.state()), "\n");
  if (!status.monitor().empty()) {
    absl::StrAppend(&text, "live page: ", Printable(status.monitor()), "\n");
  }
  if (!status.primary().empty()) {
    return absl::StrCat(text, "standby of shard ", status.shard(), ", at update ",
                        FormatCount(status.updates()), "; its primary is ",
                        Printable(status.primary()), "\n");
  }
  for (const v1::JobStatus::Standby& standby : status.standbys()) {
    absl::StrAppend(&text, "standby of shard ", standby.shard(), ": ",
                    standby.address().empty() ? "none" : Printable(standby.address()),
                    standby.ready() || standby.address().empty() ? "" : ", catching up", "\n");
  }
  if (status.shard() > 0) {
    return absl::StrCat(text, "shard ", status.shard(), " of ", status.shards(), ", at update ",
                        FormatCount(status.updates()), "; shard 0 knows the rest\n");
  }
  if (status.has_checkpoint()) {
    absl::StrAppendFormat(&text, "%s, round %s%s; %s updates, %s examples, %s examples/s\n",
                          FormatEpoch(status.epoch(), static_cast<int>(status.epochs())),
                          FormatCount(status.round()),
                          status.rounds() > 0 ? "/" + FormatCount(status.rounds()) : "",
                          FormatCount(status.updates()), FormatCount(status.examples()),
                          FormatCount(std::llround(status.examples_per_second())));
    absl::StrAppendFormat(&text, "staleness %.2f (max %d); %d shard(s), incarnation %d\n",
                          status.staleness_mean(), status.staleness_max(), status.shards(),
                          status.incarnation());
    absl::StrAppend(&text, "last checkpoint: update ", FormatCount(status.checkpoint().updates()),
                    ", ", FormatDuration(status.checkpoint().seconds_ago()), " ago\n");
  }
  if (!status.checkpoint_error().empty()) {
    absl::StrAppend(&text, "the latest failed: ", Printable(status.checkpoint_error()), "\n");
  }
  for (const v1::JobStatus::Table& table : status.tables()) {
    absl::StrAppendFormat(&text, "table %s: %s rows in %s bytes; %s hits, %s misses\n",
                          Printable(table.name()), FormatCount(table.rows()),
                          FormatCount(table.bytes()), FormatCount(table.hits()),
                          FormatCount(table.misses()));
  }
  return absl::StrCat(text, "\n", FormatWorkers(status));
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(const Credentials credentials, LoadClientCredentials(flags.credentials));
  ASSIGN_OR_RETURN(
      const v1::JobStatus status,
      FetchStatus(flags.address, credentials, std::chrono::duration<double>(flags.timeout)));
  std::cout << (flags.json ? ToJson(status).dump() + "\n" : ToText(status));
  return absl::OkStatus();
}

}  // namespace

Command AddStatus(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("status", "Shows what a running job is doing");
  command->add_option("ADDRESS", flags->address, "The server's HOST:PORT")->required();
  command->add_flag("--json", flags->json, "Prints one JSON object");
  command->add_option("--connect-timeout", flags->timeout, "How long to wait for the answer")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""))
      ->capture_default_str();
  flags->credentials.AddClientTo(*command);
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual

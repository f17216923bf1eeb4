#include "server/verify/checkpoints.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "common/base/status.h"
#include "server/checkpoint/constants.h"
#include "server/checkpoint/fault_log.h"
#include "server/checkpoint/store.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

// Those that every shard has written, by metrics.jsonl. A kill may have left any other in part.
std::set<CheckpointId> ConfirmedCheckpoints(const Disk& disk) {
  std::set<CheckpointId> confirmed;
  const Bytes file = disk.Read(kMetricsFile).value_or(Bytes{});
  int64_t incarnation = 0;
  for (const std::string_view text : absl::StrSplit(file.view, '\n')) {
    nlohmann::json line = nlohmann::json::parse(text, nullptr, false);
    if (!line.is_object()) continue;
    if (line["incarnation"].is_number_integer()) incarnation = line["incarnation"];
    if (line["event"] == "checkpoint" && line["version"].is_number_integer())
      confirmed.insert({incarnation, line["version"]});
  }
  return confirmed;
}

void VerifyNamedFiles(const v1::Manifest& manifest, Findings& findings) {
  const Disk& disk = findings.disk();
  for (const v1::RowFile& file : manifest.row_files()) {
    findings.Check(absl::StrCat(kCheckpointFolder, "/", file.name()), absl::StrCat(file.checksum()),
                   [&] {
                     RowBlocks blocks;
                     return ReadRowFile(disk, file, blocks);
                   });
  }
  const v1::Graph& graph = manifest.graph();
  if (graph.constants().empty()) return;
  findings.Check(std::string(kConstantsFile), absl::StrCat(graph.constants_size()), [&] {
    const absl::Status status = ReadConstants(disk, graph).status();
    return status.ok() ? status : absl::DataLossError(status.message());
  });
}

// A copy may lack the hidden files, but then has the other.
bool WritesHere(const Disk& disk, int shard) {
  return HasServedFrom(disk, shard) || disk.Has(IncarnationFile(shard));
}

// The files of that checkpoint that belong in this folder, and are not there.
std::vector<std::string> Lacking(const Disk& disk, const CheckpointNames& names,
                                 const CheckpointName& any) {
  std::vector<std::string> paths;
  for (int shard = 0; shard < any.shards; ++shard) {
    if (!names.contains(any.OfShard(shard)) && WritesHere(disk, shard))
      paths.push_back(any.OfShard(shard).path());
  }
  return paths;
}

// Shards remove their files of an old checkpoint one by one, once `keep` newer ones are whole.
void VerifyNoneIsMissing(const CheckpointNames& names, const std::set<CheckpointId>& confirmed,
                         int keep, Findings& findings) {
  const Disk& disk = findings.disk();
  CheckpointNames checkpoints;
  for (const CheckpointName& name : names) checkpoints.insert(name.OfShard(0));
  findings.checkpoints = static_cast<int>(checkpoints.size());
  if (names.empty()) return;
  const CheckpointName newest = *names.rbegin();
  // The user may remove old ones, but not the last.
  if (!confirmed.empty() && newest.id < *confirmed.rbegin())
    checkpoints.insert({*confirmed.rbegin(), newest.shards});
  int whole = 0;
  for (const CheckpointName& any : std::views::reverse(checkpoints)) {
    const std::vector<std::string> lacking = Lacking(disk, names, any);
    if (lacking.empty()) ++whole;
    if (whole >= keep || !confirmed.contains(any.id)) continue;
    for (const std::string& path : lacking) findings.Expect(path);
  }
  // Without the metrics, only this is certain.
  if (whole == 0) {
    for (const std::string& path : Lacking(disk, names, newest)) findings.Expect(path);
  }
  std::vector<int> elsewhere;
  for (int shard = 0; shard < newest.shards; ++shard) {
    if (!names.contains(newest.OfShard(shard)) && !WritesHere(disk, shard))
      elsewhere.push_back(shard);
  }
  if (elsewhere.empty()) return;
  findings.Note(absl::StrCat("the files of shard(s) ", absl::StrJoin(elsewhere, ", "), " of ",
                             newest.shards, " are in other folders; verify those too"));
}

}  // namespace

absl::StatusOr<std::vector<v1::Manifest>> VerifyCheckpoints(Findings& findings) {
  const Disk& disk = findings.disk();
  const std::set<CheckpointId> confirmed = ConfirmedCheckpoints(disk);
  // The listing must not be older than the metrics.
  RETURN_IF_ERROR(disk.Refresh());
  ASSIGN_OR_RETURN(const CheckpointNames names, CheckpointStore(disk).ListAll());
  std::vector<v1::Manifest> resumable;
  int keep = 1;
  for (const CheckpointName& name : names) {
    findings.Check(name.path(), "", [&] { return CheckCheckpointFile(disk, name); });
    absl::StatusOr<v1::Manifest> manifest = ReadManifest(disk, name);
    if (!manifest.ok()) continue;
    VerifyNamedFiles(*manifest, findings);
    if (name.shard > 0) continue;
    keep = manifest->job().checkpoint().keep();
    if (confirmed.empty() || name.id >= *confirmed.rbegin())
      resumable.push_back(*std::move(manifest));
  }
  VerifyNoneIsMissing(names, confirmed, keep, findings);
  findings.Check(std::string(kFaultsFile), "", [&] {
    const absl::Status status = FaultLog::Read(disk).status();
    return status.ok() ? status : absl::DataLossError(status.message());
  });
  return resumable;
}

}  // namespace accrual

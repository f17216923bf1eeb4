#include "server/output/best_tables.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"

namespace accrual {

std::string BestTables::AsideName(int64_t version) {
  return absl::StrCat(kCheckpointFolder, "/best-", version);
}

BestTables::BestTables(Disk& disk, const v1::Graph& graph, const NamedBests& named,
                       std::optional<int64_t> wanted)
    : disk_(disk), graph_(graph), named_(named) {
  if (!HasTableFiles(graph)) return;
  current_ = UpdateOfTables(disk_, kBestModelFile);
  if (wanted && current_ != wanted && UpdateOfTables(disk_, AsideName(*wanted)))
    Replace(*wanted).IgnoreError();  // Holds then says that they are missing.
  for (const std::string& name :
       disk.List(kCheckpointFolder).value_or(std::vector<std::string>())) {
    const std::vector<std::string_view> words = absl::StrSplit(name, absl::ByAnyChar("-/"));
    if (int64_t version = 0; words.size() >= 3 && words[0] == "best" && words[2] == "tables" &&
                             absl::SimpleAtoi(words[1], &version)) {
      aside_.insert(version);
    }
  }
  RemoveUnnamed();
}

bool BestTables::Holds(int64_t version) const {
  return !HasTableFiles(graph_) || current_ == version;
}

absl::Status BestTables::Replace(int64_t version) {
  if (!HasTableFiles(graph_)) return absl::OkStatus();
  const std::string folder = TablesFolderOf(kBestModelFile);
  if (current_ == version) {
    RETURN_IF_ERROR(RemoveTables(disk_, kBestModelFile));
  } else if (current_) {
    RETURN_IF_ERROR(ClearTables(disk_, graph_, AsideName(*current_)));
    RETURN_IF_ERROR(disk_.Rename(folder, TablesFolderOf(AsideName(*current_))));
    aside_.insert(*current_);
  }
  current_.reset();
  RETURN_IF_ERROR(disk_.Rename(TablesFolderOf(AsideName(version)), folder));
  current_ = version;
  aside_.erase(version);
  RemoveUnnamed();
  return absl::OkStatus();
}

void BestTables::RemoveUnnamed() {
  std::erase_if(aside_, [&](int64_t version) {
    return !named_.NamesTables(version) && ClearTables(disk_, graph_, AsideName(version)).ok();
  });
}

}  // namespace accrual

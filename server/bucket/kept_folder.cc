#include "server/bucket/kept_folder.h"

#include <absl/strings/ascii.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/store/object_url.h"
#include "server/checkpoint/file.h"

namespace accrual {
namespace {

using Json = nlohmann::json;
using Path = std::filesystem::path;

constexpr std::string_view kPartsFolder = ".uploads";
constexpr std::string_view kListFile = "changes.json";

// Takes no more room where the file system has hard links.
absl::Status Place(const Change& write, const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (std::filesystem::file_size(write.file->path(), error) == write.size &&
      link(write.file->path().c_str(), path.c_str()) == 0) {
    return write.file->Sync();
  }
  ASSIGN_OR_RETURN(const Bytes bytes, write.file->Map(write.size));
  return WriteFile(path, {bytes.view});
}

}  // namespace

Path KeptFolder(const Path& staging, std::string_view url) {
  std::string name(url.substr(kObjectScheme.size(), 100));
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c); }, '-');
  return staging / absl::StrCat("kept-", name, "-", absl::Hex(Checksum(url), absl::kZeroPad16));
}

absl::Status Keep(const Path& folder, KeptChanges kept, const std::vector<Change>& files) {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  std::filesystem::create_directories(folder / kPartsFolder, ignored);
  for (const Change& write : files) RETURN_IF_ERROR(Place(write, folder / write.name));
  for (int number = 0; Change& change : kept.changes) {
    if (!change.file) continue;
    const Path path = folder / kPartsFolder / absl::StrCat(++number);
    RETURN_IF_ERROR(Place(change, path));
    change.file = std::make_shared<StagedFile>(path, /*borrowed=*/true);
  }
  RETURN_IF_ERROR(RewriteKept(folder, kept));
  return SyncFolder(folder);
}

absl::Status RewriteKept(const Path& folder, const KeptChanges& kept) {
  Json list = {{"made_in", kept.made_in},
               {"term_text", kept.term_text},
               {"term", kept.term},
               {"changes", Json::array()}};
  for (const Change& change : kept.changes) {
    Json& entry = list["changes"].emplace_back(Json{{"name", change.name}});
    if (change.kind == Change::Kind::kCopy) entry["from"] = change.from;
    if (change.file)
      entry.update({{"file", change.file->path().filename()}, {"size", change.size}});
  }
  return WriteFile(folder / kPartsFolder / kListFile,
                   {list.dump(-1, ' ', false, Json::error_handler_t::replace)});
}

absl::StatusOr<std::optional<KeptChanges>> ReadKept(const Path& folder) {
  const Path path = folder / kPartsFolder / kListFile;
  if (access(path.c_str(), F_OK) != 0) return std::nullopt;
  ASSIGN_OR_RETURN(const Bytes text, MapFile(path));
  absl::Status damaged =
      BadInput(folder.string(), " is damaged; remove it, and the job goes on from its checkpoint");
  try {
    const Json list = Json::parse(text.view);
    KeptChanges kept{list.at("made_in").get<int64_t>(),
                     list.at("term_text").get<std::string>(),
                     list.at("term").get<int64_t>(),
                     {}};
    for (const Json& entry : list.at("changes")) {
      Change& change = kept.changes.emplace_back(
          Change{.name = entry.at("name"), .from = entry.value("from", "")});
      if (!change.from.empty()) change.kind = Change::Kind::kCopy;
      if (!entry.contains("file")) continue;
      change.kind = Change::Kind::kWrite;
      change.file = std::make_shared<StagedFile>(
          path.parent_path() / entry.at("file").get<std::string>(), /*borrowed=*/true);
      change.size = entry.at("size");
      if (!change.file->Map(change.size).ok()) return damaged;
    }
    return kept;
  } catch (const Json::exception&) {
    return damaged;
  }
}

}  // namespace accrual

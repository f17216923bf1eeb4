#include "data/data_file.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>

#include "common/base/status.h"

namespace accrual {
namespace {

absl::StatusOr<std::vector<std::string>> Matches(std::string_view pattern,
                                                 const std::filesystem::path& root,
                                                 const InputFiles& inputs) {
  ASSIGN_OR_RETURN(const std::filesystem::path path, ExpandPath(pattern, root));
  std::error_code error;
  ASSIGN_OR_RETURN(const bool exists, IsObjectUrl(path.native())
                                          ? inputs.remote().Exists(path)
                                          : std::filesystem::exists(path, error));
  if (exists) return std::vector{path.string()};
  // The root comes from the job's host, and this may be another.
  ASSIGN_OR_RETURN(const std::filesystem::path alone, ExpandPath(pattern, ""));
  const std::string_view or_root =
      path == alone || IsObjectUrl(path.native())
          ? ""
          : ", or give --data-root the folder that it starts from on this host";
  if (pattern.find_first_of("*?[") == std::string_view::npos) {
    if (error) return std::vector{path.string()};  // Opening it reports the error.
    return BadInput(path.string(), ": does not exist; check the path", or_root);
  }
  const std::string plain_root = absl::StrReplaceAll(
      root.string(), {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  ASSIGN_OR_RETURN(const std::filesystem::path full, ExpandPath(pattern, plain_root));
  ASSIGN_OR_RETURN(std::vector<std::string> matches, inputs.Glob(full));
  if (matches.empty())
    return BadInput(path.string(), ": matches no file; check the pattern", or_root);
  return matches;
}

// None unless the folder holds nothing else, since train.csv and test.csv are not one table. Like
// Spark, it overlooks names that start with a dot or an underscore.
absl::StatusOr<std::vector<DataFile>> PartsIn(const DataFile& folder) {
  std::vector<DataFile> parts;
  if (!folder.is_folder()) return parts;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, folder.files.Names(folder.path));
  for (const std::string& name : names) {
    if (name.starts_with('.') || name.starts_with('_')) continue;
    const DataFile part{folder.path / name, "", folder.files};
    if (!name.starts_with("part-") || part.is_folder()) return std::vector<DataFile>();
    // A task without rows may leave a file without bytes.
    if (!folder.files.IsEmptyFile(part.path)) parts.push_back(part);
  }
  return parts;
}

}  // namespace

std::string DataFile::extension() const {
  const std::string lower = absl::AsciiStrToLower(path.filename().string());
  return std::filesystem::path(absl::StripSuffix(lower, ".gz")).extension().string();
}

absl::StatusOr<Bytes> DataFile::Open(SpoolBudget& budget) const {
  ASSIGN_OR_RETURN(const Bytes file, files.Map(path));
  ASSIGN_OR_RETURN(Bytes content, Annotate(Gunzip(file, budget), path.string()));
  if (content.view.empty()) return BadInput(path.string(), ": is empty; download or save it again");
  return content;
}

absl::StatusOr<std::vector<DataFile>> FindFiles(const std::vector<std::string>& patterns,
                                                const std::filesystem::path& root,
                                                const InputFiles& inputs) {
  std::vector<DataFile> files;
  for (std::string_view pattern : patterns) {
    std::string member;
    if (const size_t at = absl::AsciiStrToLower(pattern).rfind(".npz:"); at != std::string::npos) {
      member = pattern.substr(at + 5);
      pattern = pattern.substr(0, at + 4);
    }
    ASSIGN_OR_RETURN(const std::vector<std::string> paths, Matches(pattern, root, inputs));
    for (const std::string& path : paths) files.push_back({path, member, inputs});
  }
  return files;
}

absl::StatusOr<std::vector<DataFile>> WithParts(const std::vector<DataFile>& files) {
  std::vector<DataFile> all;
  for (const DataFile& file : files) {
    ASSIGN_OR_RETURN(const std::vector<DataFile> parts, PartsIn(file));
    if (parts.empty()) all.push_back(file);
    all.insert(all.end(), parts.begin(), parts.end());
  }
  return all;
}

absl::StatusOr<Bytes> Gunzip(const Bytes& whole, SpoolBudget& budget) {
  std::string_view file = whole.view;
  if (!file.starts_with("\x1f\x8b\x08")) return whole;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) return absl::InternalError("zlib failed");
  const absl::Cleanup end = [&] { inflateEnd(&stream); };

  Spool content(budget);
  std::vector<char> block(size_t{1} << 18);
  while (!content.failed()) {
    const uInt offered = std::min<size_t>(file.size(), size_t{1} << 30);
    stream.next_in = reinterpret_cast<const Bytef*>(file.data());
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    file.remove_prefix(offered - stream.avail_in);
    content.Append({block.data(), block.size() - stream.avail_out});
    if (result == Z_BUF_ERROR) return BadInput("is truncated; download or compress it again");
    if (result == Z_STREAM_END) {
      // Members may follow each other, and tape archives pad with zeros.
      if (file.find_first_not_of('\0') == std::string_view::npos) break;
      inflateReset(&stream);
    } else if (result != Z_OK) {
      return BadInput("is damaged (", stream.msg != nullptr ? stream.msg : zError(result),
                      "); download or compress it again");
    }
  }
  return std::move(content).Finish();
}

}  // namespace accrual

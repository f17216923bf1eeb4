#include "server/output/table_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "common/base/status.h"
#include "common/job/tables.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kExtension = ".safetensors";
constexpr int kIndexFormat = 1;
constexpr uint64_t kFileBytes = uint64_t{64} << 20;
constexpr size_t kMaxNameBytes = 100;

std::string Hex(uint64_t checksum) { return absl::StrCat(absl::Hex(checksum, absl::kZeroPad16)); }

// A name as one part of a path. No two names give the same.
std::string Escaped(std::string_view name) {
  std::string part;
  for (const unsigned char c : name) {
    const bool plain =
        absl::ascii_isalnum(c) || c == '_' || c == '-' || (c == '.' && !part.empty());
    part += plain ? std::string(1, static_cast<char>(c)) : absl::StrFormat("%%%02X", c);
  }
  if (!part.empty() && part.size() <= kMaxNameBytes) return part;
  return absl::StrCat(part.substr(0, kMaxNameBytes), "~", Hex(Checksum(name)));
}

// From the tables' folder, up to the file's number.
std::string PrefixOf(const v1::Table& table) {
  return absl::StrCat(Escaped(table.name()), "/",
                      table.column().empty() ? "" : Escaped(table.column()) + ".");
}

uint64_t ChainChecksum(uint64_t so_far, std::string_view tensor) {
  return XXH3_64bits_withSeed(tensor.data(), tensor.size(), so_far);
}

uint64_t ChecksumOfWeights(const v1::Graph& graph, const HostBuffer& weights) {
  uint64_t checksum = 0;
  for (const v1::Parameter& tensor : graph.parameters())
    checksum = ChainChecksum(checksum, StoredBytes(tensor, weights));
  return checksum;
}

// Its length and its text. The keys come first, and then the values.
std::string HeaderOf(size_t rows, size_t dim) {
  const size_t keys = rows * sizeof(int64_t);
  const size_t end = keys + rows * dim * sizeof(float);
  return SafetensorsHeader(
      Json{{"keys", {{"dtype", "I64"}, {"shape", {rows}}, {"data_offsets", {0, keys}}}},
           {"values", {{"dtype", "F32"}, {"shape", {rows, dim}}, {"data_offsets", {keys, end}}}}}
          .dump());
}

// Null if there is none, or it is no index.
Json ReadIndex(const Disk& disk, const std::string& folder) {
  const absl::StatusOr<Bytes> file = disk.Read(absl::StrCat(folder, kTablesIndexFile));
  Json index = Json::parse(file.ok() ? file->view : "", nullptr, false);
  return index.is_object() && index["update"].is_number_integer() ? index : Json();
}

absl::Status NoIndex(const Disk& disk, const std::string& folder) {
  return absl::DataLossError(absl::StrCat(
      disk.PathOf(absl::StrCat(folder, kTablesIndexFile)), " is missing or damaged, and the ",
      "weights need their tables; copy that folder too, or let the run finish"));
}

// From the tables' folder. An index that was edited cannot lead out of it.
std::vector<std::string> FilesOf(const Json& index) {
  std::vector<std::string> names;
  const Json entries = index.flatten();
  for (const auto& [key, value] : entries.items()) {
    if (!key.ends_with("/name") || key.find("/files/") == std::string::npos) continue;
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    if (name.ends_with(kExtension) && name.find("../") == std::string::npos) names.push_back(name);
  }
  return names;
}

absl::Status OfOtherWeights(const Disk& disk, std::string_view weights_file) {
  return absl::DataLossError(absl::StrCat(disk.PathOf(TablesFolderOf(weights_file)),
                                          " belongs to other weights than ", weights_file,
                                          "; take both from one run, or let the run finish"));
}

// May throw Json::exception.
TablesIndex::File FileOf(const Json& entry, size_t dim) {
  return {entry.at("name"), entry.at("rows"), dim, entry.at("checksum")};
}

absl::StatusOr<RowBlocks> ReadRows(const Disk& disk, const std::string& folder,
                                   const TablesIndex::File& entry, int table) {
  ASSIGN_OR_RETURN(const Bytes file, DamageAsBadInput(ReadTableFile(disk, folder, entry)));
  const size_t keys = HeaderOf(entry.rows, entry.dim).size();
  const size_t values = keys + entry.rows * sizeof(int64_t);
  std::vector<RowId> ids;
  AppendIds(file.view.substr(keys, values - keys), ids);
  for (RowId& id : ids) id = IdOfKey(static_cast<int64_t>(id));
  RowBlocks blocks;
  // The header's length is a multiple of 8, so the values are aligned.
  AppendStartRows(table, entry.dim, ids, reinterpret_cast<const float*>(file.view.data() + values),
                  blocks);
  return blocks;
}

}  // namespace

std::string TablesFolderOf(std::string_view weights_file) {
  if (weights_file == kModelFile) return "tables";
  return absl::StrCat(absl::StripSuffix(weights_file, kExtension), "-tables");
}

bool HasTableFiles(const v1::Graph& graph) {
  return !std::ranges::all_of(graph.tables(), &v1::Table::has_tensor);
}

v1::Graph WithTableTensors(v1::Graph graph) {
  for (v1::Table& table : *graph.mutable_tables()) {
    if (!table.has_tensor()) continue;
    table.mutable_tensor()->set_offset(graph.size());
    *graph.add_parameters() = table.tensor();
    graph.set_size(graph.size() + ElementCount(table.tensor().shape()));
  }
  return graph;
}

HostBuffer WidenWeights(const v1::Graph& whole, const HostBuffer& weights) {
  HostBuffer wide = HostBuffer::Filled(whole.size(), 0);
  std::ranges::copy(weights.span(), wide.data());
  return wide;
}

void FillTensor(const v1::Table& table, const RowList& rows, const HostBuffer& weights) {
  const int64_t dim = table.dim();
  for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
    const int64_t key = KeyOfId(rows.ids[i]);
    if (key < 0 || key >= table.tensor().shape(0)) continue;
    std::copy_n(rows.values.data() + i * dim, dim,
                weights.data() + table.tensor().offset() + key * dim);
  }
}

int TableFileCount(const v1::Table& table, int64_t rows) {
  const uint64_t bytes = rows * (sizeof(int64_t) + table.dim() * sizeof(float));
  return static_cast<int>(std::min<uint64_t>(std::bit_ceil(bytes / kFileBytes + 1), kBuckets));
}

TableFilesWriter::TableFilesWriter(Disk& disk, const v1::Graph& graph,
                                   std::string_view weights_file)
    : disk_(disk), graph_(graph), folder_(TablesFolderOf(weights_file)) {
  for (const v1::Table& table : graph.tables()) {
    tables_.push_back({{"name", table.name()},
                       {"column", table.column()},
                       {"dim", table.dim()},
                       {"files", Json::array()}});
  }
}

absl::Status TableFilesWriter::Write(int table, const RowList& rows) {
  const size_t dim = graph_.tables(table).dim();
  std::vector<std::pair<int64_t, size_t>> order;
  order.reserve(rows.ids.size());
  for (const RowId id : rows.ids) order.emplace_back(KeyOfId(id), order.size());
  std::ranges::sort(order);
  std::string bytes = HeaderOf(order.size(), dim);
  bytes.reserve(bytes.size() + order.size() * sizeof(int64_t) + rows.values.bytes().size());
  for (const auto& [key, row] : order)
    bytes.append(reinterpret_cast<const char*>(&key), sizeof(key));
  for (const auto& [key, row] : order)
    bytes += rows.values.bytes().substr(row * dim * sizeof(float), dim * sizeof(float));
  Json& files = tables_[table]["files"];
  const std::string name =
      absl::StrFormat("%s%04d%s", PrefixOf(graph_.tables(table)), files.size(), kExtension);
  files.push_back({{"name", name}, {"rows", order.size()}, {"checksum", Hex(Checksum(bytes))}});
  return disk_.Write(absl::StrCat(folder_, "/", name), {bytes});
}

absl::Status TableFilesWriter::Finish(int64_t update, const HostBuffer& weights) {
  Json index = {{"format", kIndexFormat},
                {"update", update},
                {"weights_checksum", Hex(ChecksumOfWeights(graph_, weights))}};
  for (const Json& table : tables_) {
    if (!table.at("files").empty()) index["tables"].push_back(table);
  }
  return disk_.Write(absl::StrCat(folder_, kTablesIndexFile), {index.dump(2), "\n"});
}

absl::Status WriteTables(Disk& disk, const v1::Graph& graph, std::string_view weights_file,
                         int64_t update, const HostBuffer& weights, const RowSet& tables) {
  TableFilesWriter writer(disk, graph, weights_file);
  RETURN_IF_ERROR(ClearTables(disk, graph, weights_file));
  for (const auto& [index, rows] : tables) {
    const v1::Table& table = graph.tables(index);
    const int files = table.has_tensor() ? 0 : TableFileCount(table, std::ssize(rows.ids));
    for (int file = 0; file < files; ++file) {
      const std::span<const RowId> ids = Buckets().Part(file, files).Within(rows.ids);
      const size_t first = (ids.data() - rows.ids.data()) * table.dim();
      RETURN_IF_ERROR(writer.Write(
          index,
          {{ids.begin(), ids.end()}, rows.values.Slice(first, first + ids.size() * table.dim())}));
    }
  }
  return writer.Finish(update, weights);
}

std::optional<int64_t> UpdateOfTables(const Disk& disk, std::string_view weights_file) {
  const Json index = ReadIndex(disk, TablesFolderOf(weights_file));
  return index.is_null() ? std::nullopt : std::optional(index.at("update").get<int64_t>());
}

absl::StatusOr<std::set<int>> VisitTables(const Disk& disk, const v1::Graph& graph,
                                          std::string_view weights_file, RowBlockSink visit) {
  const std::string folder = TablesFolderOf(weights_file);
  const std::string path = disk.PathOf(absl::StrCat(folder, kTablesIndexFile));
  const Json index = ReadIndex(disk, folder);
  if (index.is_null()) return DamageAsBadInput(NoIndex(disk, folder));
  std::set<int> found;
  try {
    if (index.at("format") > kIndexFormat)
      return BadInput(path, " is from a newer release; upgrade accrual");
    for (int i = 0; i < graph.tables_size(); ++i) {
      const v1::Table& table = graph.tables(i);
      for (const Json& stored : index.at("tables")) {
        if (stored.at("name") != table.name() || stored.at("column") != table.column()) continue;
        if (stored.at("dim") != table.dim()) {
          return BadInput(path, ": ", DescribeTable(table), " has rows of ",
                          stored.at("dim").get<int>(), " where the model has ", table.dim());
        }
        found.insert(i);
        for (const Json& file : stored.at("files")) {
          ASSIGN_OR_RETURN(const RowBlocks blocks,
                           ReadRows(disk, folder, FileOf(file, table.dim()), i));
          RETURN_IF_ERROR(visit(blocks));
        }
      }
    }
  } catch (const Json::exception&) {
    return BadInput(path, " is damaged; restore it from a copy");
  }
  return found;
}

absl::StatusOr<RowSet> ReadTables(const Disk& disk, const v1::Graph& graph,
                                  std::string_view weights_file, const HostBuffer& weights) {
  std::map<int, RowBlocks> by_table;
  ASSIGN_OR_RETURN(const std::set<int> found,
                   VisitTables(disk, graph, weights_file, [&](const RowBlocks& blocks) {
                     for (const RowBlock& block : blocks)
                       by_table[static_cast<int>(block.header.table)].push_back(block);
                     return absl::OkStatus();
                   }));
  const std::string folder = TablesFolderOf(weights_file);
  if (std::ssize(found) != graph.tables_size() ||
      ReadIndex(disk, folder)["weights_checksum"] != Hex(ChecksumOfWeights(graph, weights))) {
    return DamageAsBadInput(OfOtherWeights(disk, weights_file));
  }
  RowSet tables;
  for (const int table : found) tables[table] = SortedRows(std::exchange(by_table[table], {}));
  return tables;
}

absl::StatusOr<TablesIndex> ReadTablesIndex(const Disk& disk, const std::string& folder) {
  const Json json = ReadIndex(disk, folder);
  if (json.is_null()) return NoIndex(disk, folder);
  try {
    if (json.at("format").get<int>() > kIndexFormat) {
      return BadInput(disk.PathOf(absl::StrCat(folder, kTablesIndexFile)),
                      " is from a newer release; upgrade accrual");
    }
    TablesIndex index{json.at("weights_checksum"), {}};
    for (const Json& table : json.at("tables")) {
      for (const Json& entry : table.at("files")) {
        const TablesIndex::File& file = index.files.emplace_back(FileOf(entry, table.at("dim")));
        if (file.name.find("../") != std::string::npos) return NoIndex(disk, folder);
      }
    }
    return index;
  } catch (const Json::exception&) {
    return NoIndex(disk, folder);
  }
}

absl::StatusOr<Bytes> ReadTableFile(const Disk& disk, const std::string& folder,
                                    const TablesIndex::File& file) {
  const std::string path = absl::StrCat(folder, "/", file.name);
  absl::StatusOr<Bytes> bytes = disk.Read(path);
  RETURN_IF_ERROR(disk.failure());
  if (!bytes.ok()) return absl::DataLossError(bytes.status().message());
  const std::string header = HeaderOf(file.rows, file.dim);
  const size_t size = bytes->view.size();
  if (file.rows > size || !bytes->view.starts_with(header) ||
      size != header.size() + file.rows * (sizeof(int64_t) + file.dim * sizeof(float)) ||
      file.checksum != Hex(Checksum(bytes->view))) {
    return absl::DataLossError(disk.PathOf(path) +
                               " is damaged or was changed; restore it from a copy");
  }
  return bytes;
}

absl::Status CheckTablesBelong(const Disk& disk, const v1::Graph& graph,
                               std::string_view weights_file, const WeightsFile& weights) {
  ASSIGN_OR_RETURN(const TablesIndex index, ReadTablesIndex(disk, TablesFolderOf(weights_file)));
  uint64_t checksum = 0;
  for (const v1::Parameter& tensor : graph.parameters()) {
    const auto found = weights.tensors.find(tensor.name());
    if (found == weights.tensors.end()) return OfOtherWeights(disk, weights_file);
    checksum = ChainChecksum(checksum, found->second);
  }
  return index.weights_checksum == Hex(checksum) ? absl::OkStatus()
                                                 : OfOtherWeights(disk, weights_file);
}

absl::Status CopyTables(const Disk& from, std::string_view from_file, Disk& to,
                        std::string_view to_file) {
  const std::string source = TablesFolderOf(from_file);
  const std::string target = TablesFolderOf(to_file);
  const Json text = ReadIndex(from, source);
  ASSIGN_OR_RETURN(const TablesIndex index, ReadTablesIndex(from, source));
  // Tables that are there must not give way to damaged ones.
  if (const Json present = ReadIndex(to, target); !present.is_null()) {
    for (const TablesIndex::File& file : index.files)
      RETURN_IF_ERROR(ReadTableFile(from, source, file).status());
    if (present == text) return absl::OkStatus();
    RETURN_IF_ERROR(RemoveTables(to, to_file));
  }
  for (const TablesIndex::File& file : index.files) {
    ASSIGN_OR_RETURN(const Bytes bytes, ReadTableFile(from, source, file));
    RETURN_IF_ERROR(to.Write(absl::StrCat(target, "/", file.name), {bytes.view}));
  }
  return to.Write(absl::StrCat(target, kTablesIndexFile), {text.dump(2), "\n"});
}

absl::Status ClearTables(Disk& disk, const v1::Graph& graph, std::string_view weights_file) {
  const std::string root = TablesFolderOf(weights_file);
  RETURN_IF_ERROR(disk.Remove(absl::StrCat(root, kTablesIndexFile)));
  for (const v1::Table& table : graph.tables()) {
    const std::string folder = absl::StrCat(root, "/", Escaped(table.name()));
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(folder));
    for (const std::string& name : names) {
      const std::string path = absl::StrCat(folder, "/", name);
      std::string_view number = absl::StripSuffix(path, kPartialSuffix);
      if (absl::ConsumePrefix(&number, absl::StrCat(root, "/", PrefixOf(table))) &&
          absl::ConsumeSuffix(&number, kExtension) && number.size() == 4 &&
          std::ranges::all_of(number, absl::ascii_isdigit)) {
        RETURN_IF_ERROR(disk.Remove(path));
      }
    }
    disk.Remove(folder).IgnoreError();  // A folder goes only once it is empty.
  }
  disk.Remove(root).IgnoreError();
  return absl::OkStatus();
}

absl::Status RemoveTables(Disk& disk, std::string_view weights_file) {
  const std::string folder = TablesFolderOf(weights_file);
  const Json index = ReadIndex(disk, folder);
  if (index.is_null()) return absl::OkStatus();
  for (const std::string& name : FilesOf(index)) {
    RETURN_IF_ERROR(disk.Remove(absl::StrCat(folder, "/", name)));
    disk.Remove(absl::StrCat(folder, "/", name.substr(0, name.find('/')))).IgnoreError();
  }
  RETURN_IF_ERROR(disk.Remove(absl::StrCat(folder, kTablesIndexFile)));
  disk.Remove(folder).IgnoreError();
  return absl::OkStatus();
}

}  // namespace accrual

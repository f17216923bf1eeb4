// The tables that go with a file of weights: a folder of safetensors files, and their index.
#pragma once

#include <absl/status/statusor.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "common/base/disk.h"
#include "common/tensor/safetensors.h"
#include "server/checkpoint/row_file.h"

namespace accrual {

// "tables" for model.safetensors, and "NAME-tables" for any other NAME.safetensors.
std::string TablesFolderOf(std::string_view weights_file);

// Whether any table goes there. One that stands for a script's tensor is among the weights instead.
bool HasTableFiles(const v1::Graph& graph);

// The graph with those tensors after its parameters, as the files of weights hold them.
v1::Graph WithTableTensors(v1::Graph graph);

// The weights in that layout, with zeros for the tables' tensors.
HostBuffer WidenWeights(const v1::Graph& whole, const HostBuffer& weights);

// Writes such a table's rows to their place in those weights. `table` is of that graph.
void FillTensor(const v1::Table& table, const RowList& rows, const HostBuffer& weights);

// Into how many equal ranges of buckets a table is cut, each with a file of its own.
int TableFileCount(const v1::Table& table, int64_t rows);

// Writes the tables of one file of weights, after ClearTables. They count as absent until Finish
// has succeeded.
class TableFilesWriter {
 public:
  // The references must outlive it.
  TableFilesWriter(Disk& disk, const v1::Graph& graph, std::string_view weights_file);

  // A table's files are numbered in the order of the calls.
  absl::Status Write(int table, const RowList& rows);
  absl::Status Finish(int64_t update, const HostBuffer& weights);

 private:
  Disk& disk_;
  const v1::Graph& graph_;
  const std::string folder_;
  nlohmann::ordered_json tables_;
};

// All of that, for rows that are in memory.
absl::Status WriteTables(Disk& disk, const v1::Graph& graph, std::string_view weights_file,
                         int64_t update, const HostBuffer& weights, const RowSet& tables);

// The update whose tables are there, if any are.
std::optional<int64_t> UpdateOfTables(const Disk& disk, std::string_view weights_file);

// Visits the files of those of the graph's tables that are there, by name and column, as rows that
// a run starts from. Returns those tables.
absl::StatusOr<std::set<int>> VisitTables(const Disk& disk, const v1::Graph& graph,
                                          std::string_view weights_file, RowBlockSink visit);
// All of the graph's tables, which must have been written with these weights.
absl::StatusOr<RowSet> ReadTables(const Disk& disk, const v1::Graph& graph,
                                  std::string_view weights_file, const HostBuffer& weights);

// What the index of a folder of tables says.
struct TablesIndex {
  struct File {
    std::string name;  // From the folder.
    size_t rows = 0;
    size_t dim = 0;
    std::string checksum;
  };

  std::string weights_checksum;
  std::vector<File> files;
};

inline constexpr std::string_view kTablesIndexFile = "/index.json";

// These three fail with kDataLoss for what is missing or damaged, and load no rows.
absl::StatusOr<TablesIndex> ReadTablesIndex(const Disk& disk, const std::string& folder);
absl::StatusOr<Bytes> ReadTableFile(const Disk& disk, const std::string& folder,
                                    const TablesIndex::File& file);
// Whether the tables were written with these weights.
absl::Status CheckTablesBelong(const Disk& disk, const v1::Graph& graph,
                               std::string_view weights_file, const WeightsFile& weights);

// Checks each file too.
absl::Status CopyTables(const Disk& from, std::string_view from_file, Disk& to,
                        std::string_view to_file);

// Removes the index and the files of the graph's tables, also those of an attempt that broke off.
absl::Status ClearTables(Disk& disk, const v1::Graph& graph, std::string_view weights_file);
// Removes only the files that the index lists.
absl::Status RemoveTables(Disk& disk, std::string_view weights_file);

}  // namespace accrual

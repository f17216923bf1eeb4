// The files in which checkpoints keep the rows of tables. docs/formats.md describes their bytes.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/base/disk.h"
#include "common/tensor/rows.h"
#include "proto/checkpoint.pb.h"

namespace accrual {

// After the name of the checkpoint that first held the file. The second is for rows that a run
// starts from, which a shard's own file of the same version must not replace.
inline constexpr std::string_view kRowFileSuffix = ".rows";
inline constexpr std::string_view kStartRowsSuffix = ".start";

// Records of one table, in any order. Each is a row's id and then `floats` floats.
struct RowBlock {
  enum class Kind : uint8_t {
    kValues,
    kValuesAndState,
    kCount,  // Of a key that is below min_count.
  };

  struct Header {
    uint64_t checksum = 0;  // Of the records.
    uint32_t table = 0;
    uint32_t records = 0;
    uint32_t floats = 0;
    // The buckets in which its ids lie.
    uint16_t begin = 0;
    uint16_t end = kBuckets;
    Kind kind = Kind::kValues;
    uint8_t rule = 0;  // The RowOptimizer.Type whose state it has.
    // Whether the last float holds a uint32, the round in which the row counts as evicted.
    uint8_t expires = 0;
    // Whether the rows come from another run or layout. That had made `rounds` rounds.
    uint8_t adopted = 0;
    uint32_t rounds = 0;
  };

  // From a header and its records, at the start of `bytes`. It leaves the checksum unchecked.
  static absl::StatusOr<RowBlock> Parse(const Bytes& bytes);

  std::string_view header_bytes() const {
    return {reinterpret_cast<const char*>(&header), sizeof(header)};
  }
  size_t record_bytes() const { return sizeof(RowId) + header.floats * sizeof(float); }
  Buckets buckets() const { return {header.begin, header.end}; }
  RowId id(size_t record) const;
  // Not aligned.
  const char* floats(size_t record) const {
    return records.view.data() + record * record_bytes() + sizeof(RowId);
  }

  Header header;
  Bytes records;
};

using RowBlocks = std::vector<RowBlock>;
using RowBlockSink = absl::FunctionRef<absl::Status(const RowBlocks&)>;
using RowFiles = google::protobuf::RepeatedPtrField<v1::RowFile>;

// Of blocks of one table's values, in which no id comes twice.
RowList SortedRows(const RowBlocks& blocks);

// Gathers records into blocks that all have the same header, apart from its counts.
class RowBlockBuilder {
 public:
  explicit RowBlockBuilder(const RowBlock::Header& header) : header_(header) {}

  void Add(RowId id, const float* floats);
  // Appends all that was added, and starts again. Returns the bytes of the records.
  size_t MoveTo(RowBlocks& blocks);

 private:
  void EndBlock();

  RowBlock::Header header_;
  std::string open_;
  RowBlocks ended_;
};

// Appends the rows as those that a run starts from.
void AppendStartRows(int table, size_t dim, std::span<const RowId> ids, const float* values,
                     RowBlocks& blocks);

// Writes one file, piece by piece. After a failure it writes no more.
class RowFileWriter {
 public:
  // `name` is within the folder of checkpoints. `disk` must outlive the writer.
  RowFileWriter(Disk& disk, std::string name);

  // Fills in the blocks' checksums.
  absl::Status Append(std::span<const RowBlock> blocks);
  // Once the file would survive a power loss.
  absl::StatusOr<v1::RowFile> Finish();

 private:
  absl::Status Flush(std::string& bytes);

  Disk& disk_;
  const std::string path_;
  v1::RowFile file_;
  int64_t synced_ = 0;
  absl::Status failure_;
};

// The name of the checkpoint that a file in the folder of checkpoints is named after.
std::string_view WithoutRowSuffix(std::string_view file);

// Appends the file's blocks, which keep it mapped. Fails with kDataLoss if it is damaged.
absl::Status ReadRowFile(const Disk& disk, const v1::RowFile& file, RowBlocks& blocks);

// For a message: the header, and then the records, which are not copied.
absl::Cord ToCord(const RowBlock& block);
absl::StatusOr<RowBlock> FromCord(const absl::Cord& bytes);

}  // namespace accrual

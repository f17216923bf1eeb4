#include "server/checkpoint/row_file.h"

#include <absl/strings/strip.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/base/status.h"
#include "server/checkpoint/file.h"

namespace accrual {
namespace {

static_assert(sizeof(RowBlock::Header) == 32 &&
              std::has_unique_object_representations_v<RowBlock::Header>);

// A container's limit counts the pages that have yet to reach the disk.
constexpr int64_t kMaxUnsyncedBytes = int64_t{64} << 20;

uint64_t ChainChecksum(uint64_t so_far, const RowBlock& block) {
  return XXH3_64bits_withSeed(&block.header, sizeof(block.header), so_far);
}

}  // namespace

absl::StatusOr<RowBlock> RowBlock::Parse(const Bytes& bytes) {
  RowBlock block;
  if (bytes.view.size() >= sizeof(Header)) {
    std::memcpy(&block.header, bytes.view.data(), sizeof(Header));
    const std::string_view rest = bytes.view.substr(sizeof(Header));
    if (block.header.records <= rest.size() / block.record_bytes()) {
      block.records = {rest.substr(0, block.header.records * block.record_bytes()), bytes.owner};
      return block;
    }
  }
  return absl::DataLossError("a block of rows is cut short");
}

RowId RowBlock::id(size_t record) const {
  RowId id = 0;
  std::memcpy(&id, floats(record) - sizeof(id), sizeof(id));
  return id;
}

RowList SortedRows(const RowBlocks& blocks) {
  std::vector<std::pair<RowId, const char*>> records;
  for (const RowBlock& block : blocks) {
    for (size_t i = 0; i < block.header.records; ++i)
      records.emplace_back(block.id(i), block.floats(i));
  }
  std::ranges::sort(records, {}, [](const auto& record) { return record.first; });
  const size_t dim = blocks.empty() ? 0 : blocks.front().header.floats;
  RowList rows{{}, HostBuffer::Allocate(records.size() * dim)};
  rows.ids.reserve(records.size());
  for (const auto& [id, values] : records) {
    std::memcpy(rows.values.data() + rows.ids.size() * dim, values, dim * sizeof(float));
    rows.ids.push_back(id);
  }
  return rows;
}

void RowBlockBuilder::Add(RowId id, const float* floats) {
  const size_t bytes = header_.floats * sizeof(float);
  if (open_.size() + sizeof(id) + bytes > kMaxRowMessageBytes) EndBlock();
  open_.append(reinterpret_cast<const char*>(&id), sizeof(id));
  open_.append(reinterpret_cast<const char*>(floats), bytes);
  ++header_.records;
}

void RowBlockBuilder::EndBlock() {
  if (header_.records > 0) ended_.push_back({header_, Bytes::Of(std::exchange(open_, {}))});
  header_.records = 0;
}

size_t RowBlockBuilder::MoveTo(RowBlocks& blocks) {
  EndBlock();
  size_t bytes = 0;
  for (RowBlock& block : std::exchange(ended_, {})) {
    bytes += blocks.emplace_back(std::move(block)).records.view.size();
  }
  return bytes;
}

void AppendStartRows(int table, size_t dim, std::span<const RowId> ids, const float* values,
                     RowBlocks& blocks) {
  RowBlockBuilder builder(
      {.table = static_cast<uint32_t>(table), .floats = static_cast<uint32_t>(dim), .adopted = 1});
  for (size_t i = 0; i < ids.size(); ++i) builder.Add(ids[i], values + i * dim);
  builder.MoveTo(blocks);
}

RowFileWriter::RowFileWriter(Disk& disk, std::string name)
    : disk_(disk), path_(absl::StrCat(kCheckpointFolder, "/", name)) {
  file_.set_name(std::move(name));
}

absl::Status RowFileWriter::Append(std::span<const RowBlock> blocks) {
  std::string bytes;
  for (RowBlock block : blocks) {
    block.header.checksum = Checksum(block.records.view);
    file_.set_checksum(ChainChecksum(file_.checksum(), block));
    bytes.append(block.header_bytes()).append(block.records.view);
    if (bytes.size() >= kMaxRowMessageBytes) RETURN_IF_ERROR(Flush(bytes));
  }
  return Flush(bytes);
}

absl::Status RowFileWriter::Flush(std::string& bytes) {
  if (failure_.ok()) failure_ = disk_.WriteEnd(path_, file_.bytes(), bytes);
  file_.set_bytes(file_.bytes() + std::ssize(bytes));
  bytes.clear();
  if (failure_.ok() && file_.bytes() - synced_ >= kMaxUnsyncedBytes) {
    failure_ = disk_.Sync(path_);
    synced_ = file_.bytes();
  }
  return failure_;
}

absl::StatusOr<v1::RowFile> RowFileWriter::Finish() {
  RETURN_IF_ERROR(Append({}));
  RETURN_IF_ERROR(disk_.Sync(path_));
  return file_;
}

std::string_view WithoutRowSuffix(std::string_view file) {
  return absl::StripSuffix(absl::StripSuffix(file, kRowFileSuffix), kStartRowsSuffix);
}

absl::Status ReadRowFile(const Disk& disk, const v1::RowFile& file, RowBlocks& blocks) {
  const std::string path = absl::StrCat(kCheckpointFolder, "/", file.name());
  const auto damaged = [&](std::string_view symptom) {
    return absl::DataLossError(absl::StrCat(disk.PathOf(path), " is damaged: ", symptom));
  };
  absl::StatusOr<Bytes> rest = disk.Read(path);
  RETURN_IF_ERROR(disk.failure());
  if (!rest.ok()) return absl::DataLossError(rest.status().message());
  if (std::ssize(rest->view) != file.bytes())
    return damaged("it does not have the length that the checkpoint gives");
  uint64_t checksum = 0;
  while (!rest->view.empty()) {
    const absl::StatusOr<RowBlock> block = RowBlock::Parse(*rest);
    if (!block.ok() || block->header.checksum != Checksum(block->records.view))
      return damaged("its rows do not match their checksum");
    checksum = ChainChecksum(checksum, *block);
    rest->view.remove_prefix(sizeof(RowBlock::Header) + block->records.view.size());
    blocks.push_back(*block);
  }
  return checksum == file.checksum() ? absl::OkStatus()
                                     : damaged("it does not match the checkpoint's checksum");
}

absl::Cord ToCord(const RowBlock& block) {
  absl::Cord bytes(block.header_bytes());
  bytes.Append(absl::MakeCordFromExternal(block.records.view, [keep_alive = block.records] {}));
  return bytes;
}

absl::StatusOr<RowBlock> FromCord(const absl::Cord& bytes) {
  return RowBlock::Parse(Bytes::Of(std::string(bytes)));
}

}  // namespace accrual

// One shard's file of a checkpoint: its name and its bytes. docs/formats.md describes both.
#pragma once

#include <absl/status/statusor.h>

#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/base/disk.h"
#include "common/tensor/host_buffer.h"
#include "proto/checkpoint.pb.h"
#include "server/checkpoint/row_file.h"

namespace accrual {

inline constexpr std::string_view kCheckpointFolder = "checkpoints";
inline constexpr uint32_t kCheckpointFormat = 4;

// Ordered from old to new. Within an incarnation, a version has only one content.
struct CheckpointId {
  // Older than all others if the file is no checkpoint.
  static CheckpointId Of(std::string_view file);

  int64_t incarnation = 0;
  int64_t version = 0;

  auto operator<=>(const CheckpointId&) const = default;
};

struct CheckpointName {
  CheckpointId id;
  int shards = 1;
  int shard = 0;

  static std::optional<CheckpointName> Parse(std::string_view file);
  static CheckpointName Of(const v1::Manifest& manifest);

  std::string file() const;
  std::string path() const;  // From the output folder.
  CheckpointName OfShard(int other) const { return {id, shards, other}; }
  auto operator<=>(const CheckpointName&) const = default;
};

struct Checkpoint {
  v1::Manifest manifest;
  // The weights, and then the optimizer's state unless that is new.
  std::vector<HostBuffer> buffers;
  // Those of the manifest's row files. A later record of an id replaces an earlier one.
  RowBlocks rows = {};
  // Only for WriteStartRows: yields further rows, which need not fit in memory.
  std::function<absl::Status(RowBlockSink)> more_rows = {};
};

uint64_t Checksum(std::string_view bytes);

// Writes any rows to one new file, which the manifest then names alone.
absl::Status WriteStartRows(Disk& disk, Checkpoint& checkpoint);
// Fills in the checksums. The manifest's row files must have been written.
absl::Status WriteCheckpoint(Disk& disk, Checkpoint checkpoint);

// How many bytes a file that starts so has up to the end of its manifest.
size_t HeadBytes(std::string_view start);

// These three fail with kDataLoss if the file is damaged or unreadable, but not if its store is
// down. They count one of a later format as bad input.
absl::StatusOr<v1::Manifest> ReadManifest(const Disk& disk, const CheckpointName& name);
absl::StatusOr<Checkpoint> ReadCheckpoint(const Disk& disk, const CheckpointName& name);
// Without its row files, and without a copy.
absl::Status CheckCheckpointFile(const Disk& disk, const CheckpointName& name);

}  // namespace accrual

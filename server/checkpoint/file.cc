#include "server/checkpoint/file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <xxhash.h>

#include <array>
#include <cstring>

#include "common/base/status.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

constexpr std::array<char, 8> kMagic = {'A', 'C', 'C', 'R', 'U', 'A', 'L', '\n'};

// The same in every format, so that damage is never taken for a later format.
struct Prefix {
  std::array<char, 8> magic = kMagic;
  uint64_t checksum = 0;  // Of all that follows it, up to the manifest's end.
  uint32_t format = kCheckpointFormat;
  uint32_t manifest_bytes = 0;
};
constexpr size_t kCheckedFrom = offsetof(Prefix, format);

absl::Status Damaged(const Disk& disk, const CheckpointName& name, std::string_view symptom) {
  return absl::DataLossError(absl::StrCat(disk.PathOf(name.path()), " is damaged: ", symptom));
}

// Returns the bytes after the manifest.
absl::StatusOr<Bytes> Open(const Disk& disk, const CheckpointName& name, absl::StatusOr<Bytes> file,
                           v1::Manifest& manifest) {
  RETURN_IF_ERROR(disk.failure());
  if (!file.ok()) return absl::DataLossError(file.status().message());
  Prefix prefix;
  if (file->view.size() < sizeof(prefix)) return Damaged(disk, name, "it is cut short");
  std::memcpy(&prefix, file->view.data(), sizeof(prefix));
  const std::string_view head = file->view.substr(0, HeadBytes(file->view));
  if (prefix.magic != kMagic || prefix.checksum != Checksum(head.substr(kCheckedFrom))) {
    return Damaged(disk, name, "its manifest does not match its checksum");
  }
  if (prefix.format > kCheckpointFormat) {
    return BadInput(disk.PathOf(name.path()), " has format ", prefix.format,
                    ", from a newer release; upgrade accrual");
  }
  if (!manifest.ParseFromString(head.substr(sizeof(prefix))) ||
      CheckpointName::Of(manifest) != name) {
    return Damaged(disk, name, "its content does not match its name");
  }
  file->view.remove_prefix(head.size());
  return file;
}

// Visits the bytes of each buffer, once they have proved sound.
absl::Status VisitBuffers(const Disk& disk, const CheckpointName& name, v1::Manifest& manifest,
                          absl::FunctionRef<void(std::string_view)> visit) {
  ASSIGN_OR_RETURN(Bytes rest, Open(disk, name, disk.Read(name.path()), manifest));
  const auto& checksums = manifest.checksums();
  const size_t size = SizeOf(manifest.shard());
  const size_t bytes = size * sizeof(float);
  if (checksums.empty() || size > rest.view.size() ||
      rest.view.size() != bytes * checksums.size()) {
    return Damaged(disk, name, "it does not have the length that its manifest gives");
  }
  for (const uint64_t checksum : checksums) {
    const std::string_view buffer = rest.view.substr(0, bytes);
    if (Checksum(buffer) != checksum)
      return Damaged(disk, name, "its tensors do not match their checksum");
    visit(buffer);
    rest.view.remove_prefix(bytes);
  }
  return absl::OkStatus();
}

}  // namespace

CheckpointId CheckpointId::Of(std::string_view file) {
  return CheckpointName::Parse(file).value_or(CheckpointName{}).id;
}

std::optional<CheckpointName> CheckpointName::Parse(std::string_view file) {
  const std::vector<std::string_view> parts = absl::StrSplit(file, absl::ByAnyChar("-."));
  CheckpointName name;
  if (parts.size() == 6 && absl::SimpleAtoi(parts[0], &name.id.incarnation) &&
      absl::SimpleAtoi(parts[1], &name.id.version) && absl::SimpleAtoi(parts[2], &name.shard) &&
      absl::SimpleAtoi(parts[4], &name.shards) && name.shard < name.shards &&
      name.shards <= kMaxShards && name.file() == file) {
    return name;
  }
  return std::nullopt;
}

CheckpointName CheckpointName::Of(const v1::Manifest& manifest) {
  return {{manifest.incarnation(), manifest.position().version()},
          manifest.shard().count(),
          manifest.shard().index()};
}

std::string CheckpointName::file() const {
  return absl::StrFormat("%04d-%010d.%d-of-%d.ckpt", id.incarnation, id.version, shard, shards);
}

std::string CheckpointName::path() const { return absl::StrCat(kCheckpointFolder, "/", file()); }

uint64_t Checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

absl::Status WriteStartRows(Disk& disk, Checkpoint& checkpoint) {
  if (checkpoint.rows.empty() && !checkpoint.more_rows) return absl::OkStatus();
  v1::Manifest& manifest = checkpoint.manifest;
  RowFileWriter writer(disk, absl::StrCat(CheckpointName::Of(manifest).file(), kStartRowsSuffix));
  const auto append = [&](const RowBlocks& blocks) { return writer.Append(blocks); };
  RETURN_IF_ERROR(append(checkpoint.rows));
  if (checkpoint.more_rows) RETURN_IF_ERROR(checkpoint.more_rows(append));
  manifest.clear_row_files();
  ASSIGN_OR_RETURN(*manifest.add_row_files(), writer.Finish());
  return absl::OkStatus();
}

absl::Status WriteCheckpoint(Disk& disk, Checkpoint checkpoint) {
  v1::Manifest& manifest = checkpoint.manifest;
  manifest.clear_checksums();
  std::vector<std::string_view> parts(1);
  for (const HostBuffer& buffer : checkpoint.buffers) {
    manifest.add_checksums(Checksum(parts.emplace_back(buffer.bytes())));
  }
  Prefix prefix{.manifest_bytes = static_cast<uint32_t>(manifest.ByteSizeLong())};
  std::string head(reinterpret_cast<const char*>(&prefix), sizeof(prefix));
  manifest.AppendToString(&head);
  prefix.checksum = Checksum(std::string_view(head).substr(kCheckedFrom));
  std::memcpy(head.data(), &prefix, sizeof(prefix));
  parts[0] = head;
  return disk.Write(CheckpointName::Of(manifest).path(), parts);
}

size_t HeadBytes(std::string_view start) {
  Prefix prefix;
  if (start.size() >= sizeof(prefix)) std::memcpy(&prefix, start.data(), sizeof(prefix));
  return sizeof(prefix) + prefix.manifest_bytes;
}

absl::StatusOr<v1::Manifest> ReadManifest(const Disk& disk, const CheckpointName& name) {
  v1::Manifest manifest;
  RETURN_IF_ERROR(Open(disk, name, disk.ReadHead(name.path()), manifest).status());
  return manifest;
}

absl::StatusOr<Checkpoint> ReadCheckpoint(const Disk& disk, const CheckpointName& name) {
  Checkpoint checkpoint;
  RETURN_IF_ERROR(VisitBuffers(disk, name, checkpoint.manifest, [&](std::string_view bytes) {
    const HostBuffer& buffer =
        checkpoint.buffers.emplace_back(HostBuffer::Allocate(bytes.size() / sizeof(float)));
    bytes.copy(reinterpret_cast<char*>(buffer.data()), bytes.size());
  }));
  for (const v1::RowFile& file : checkpoint.manifest.row_files()) {
    RETURN_IF_ERROR(ReadRowFile(disk, file, checkpoint.rows));
  }
  return checkpoint;
}

absl::Status CheckCheckpointFile(const Disk& disk, const CheckpointName& name) {
  v1::Manifest manifest;
  return VisitBuffers(disk, name, manifest, [](std::string_view) {});
}

}  // namespace accrual

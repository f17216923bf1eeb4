#include "data/array/idx.h"

#include <optional>

#include "common/base/status.h"

namespace accrual {
namespace {

std::optional<ElementType> TypeOf(char code) {
  switch (code) {
    case 8:
      return ElementType::kUint8;
    case 9:
      return ElementType::kInt8;
    case 11:
      return ElementType::kInt16;
    case 12:
      return ElementType::kInt32;
    case 13:
      return ElementType::kFloat32;
    case 14:
      return ElementType::kFloat64;
    default:
      return std::nullopt;
  }
}

}  // namespace

bool IsIdx(std::string_view file) { return file.starts_with(std::string_view("\0\0", 2)); }

absl::StatusOr<Array> ParseIdxHeader(const Bytes& file) {
  const std::string_view bytes = file.view;
  const size_t header = bytes.size() < 4 ? 4 : 4 + 4 * size_t{static_cast<uint8_t>(bytes[3])};
  if (bytes.size() < header) return BadInput("is truncated in its header; download it again");
  const std::optional<ElementType> type = TypeOf(bytes[2]);
  if (!type) return BadInput("is not an IDX file: its type code is unknown; save the data as .npy");

  Array array{*type, /*big_endian=*/true, {}, {bytes.substr(header), file.owner}};
  for (size_t at = 4; at < header; at += 4) {
    int64_t dimension = 0;
    for (const char byte : bytes.substr(at, 4)) {
      dimension = dimension << 8 | static_cast<uint8_t>(byte);
    }
    array.shape.push_back(dimension);
  }
  return array;
}

absl::StatusOr<Array> ParseIdx(const Bytes& file) {
  ASSIGN_OR_RETURN(Array array, ParseIdxHeader(file));
  RETURN_IF_ERROR(CheckSize(array, array.bytes.view.size()));
  return array;
}

}  // namespace accrual

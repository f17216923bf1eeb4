#include "data/array/npy.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <array>
#include <cstring>
#include <optional>

#include "common/base/status.h"

namespace accrual {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxHeaderBytes = size_t{1} << 20;

// The header is a Python dictionary. Returns the text from the value of `key` on.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  for (const std::string_view quote : {"'", "\""}) {
    const std::string quoted = absl::StrCat(quote, key, quote);
    if (const size_t at = header.find(quoted); at != std::string_view::npos) {
      std::string_view rest = absl::StripLeadingAsciiWhitespace(header.substr(at + quoted.size()));
      if (absl::ConsumePrefix(&rest, ":")) return absl::StripLeadingAsciiWhitespace(rest);
    }
  }
  return {};
}

std::optional<Shape> ParseShape(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) return std::nullopt;
  Shape shape;
  for (const std::string_view item :
       absl::StrSplit(text.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    // Python 2 wrote 3L.
    if (!absl::SimpleAtoi(absl::StripSuffix(item, "L"), &shape.emplace_back()) ||
        shape.back() < 0) {
      return std::nullopt;
    }
  }
  return shape;
}

absl::Status ParseType(std::string_view text, Array& array) {
  using enum ElementType;
  constexpr std::array<std::pair<std::string_view, ElementType>, 12> kTypes = {{{"b1", kUint8},
                                                                                {"u1", kUint8},
                                                                                {"i1", kInt8},
                                                                                {"u2", kUint16},
                                                                                {"i2", kInt16},
                                                                                {"u4", kUint32},
                                                                                {"i4", kInt32},
                                                                                {"u8", kUint64},
                                                                                {"i8", kInt64},
                                                                                {"f2", kFloat16},
                                                                                {"f4", kFloat32},
                                                                                {"f8", kFloat64}}};
  // As in '<f4'.
  if (text.size() >= 5 && text[0] == text[4] && absl::StrContains("<>|=", text[1])) {
    for (const auto& [code, type] : kTypes) {
      if (text.substr(2, 2) != code) continue;
      array.type = type;
      array.big_endian = text[1] == '>';
      return absl::OkStatus();
    }
  }
  return BadInput("holds dtype ", text.substr(0, std::min<size_t>(text.find(','), 40)),
                  ", which is not plain numbers; save array.astype('float32') instead");
}

absl::StatusOr<Bytes> ToRowMajor(const Array& array, SpoolBudget& budget) {
  const size_t element = ElementBytes(array.type);
  Spool copy(budget);
  Shape strides(array.shape.size(), 1);
  for (size_t axis = 1; axis < strides.size(); ++axis) {
    strides[axis] = strides[axis - 1] * array.shape[axis - 1];
  }
  Shape index(array.shape.size(), 0);
  int64_t source = 0;
  for (size_t at = 0; at < array.bytes.view.size(); at += element) {
    copy.Append(array.bytes.view.substr(source * element, element));
    for (size_t axis = index.size(); axis-- > 0;) {
      source += strides[axis];
      if (++index[axis] < array.shape[axis]) break;
      source -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
  return std::move(copy).Finish();
}

}  // namespace

bool IsNpy(std::string_view file) { return file.starts_with(kMagic); }

absl::StatusOr<Array> ParseNpyHeader(const Bytes& file, bool& fortran_order) {
  const std::string_view bytes = file.view;
  absl::Status truncated = BadInput("is truncated in its header; save it again");
  if (bytes.size() < 12) return truncated;
  const int version = static_cast<uint8_t>(bytes[6]);
  if (version < 1 || version > 3) {
    return BadInput("has NPY version ", version, ", not 1 to 3; save it again with numpy.save");
  }
  const size_t start = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 8, start - 8);
  if (length > kMaxHeaderBytes) return BadInput("has an NPY header of over 1 MiB; save it again");
  if (length > bytes.size() - start) return truncated;

  const std::string_view header = bytes.substr(start, length);
  const std::string_view order = ValueOf(header, "fortran_order");
  const std::optional<Shape> shape = ParseShape(ValueOf(header, "shape"));
  if (!shape || shape->size() > 64 || !(order.starts_with("True") || order.starts_with("False"))) {
    return BadInput("has a damaged NPY header; save it again with numpy.save");
  }
  Array array{.shape = *shape, .bytes = {bytes.substr(start + length), file.owner}};
  RETURN_IF_ERROR(ParseType(ValueOf(header, "descr"), array));
  fortran_order = order.starts_with("True");
  return array;
}

absl::StatusOr<Array> ParseNpy(const Bytes& file, SpoolBudget& budget) {
  bool fortran_order = false;
  ASSIGN_OR_RETURN(Array array, ParseNpyHeader(file, fortran_order));
  RETURN_IF_ERROR(CheckSize(array, array.bytes.view.size()));
  if (fortran_order) {
    ASSIGN_OR_RETURN(array.bytes, ToRowMajor(array, budget));
  }
  return array;
}

}  // namespace accrual

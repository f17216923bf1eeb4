#include "worker/data/gzip.h"

#include <absl/cleanup/cleanup.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "common/status.h"

namespace accrual {
namespace {

// The trailer holds the size modulo 2^32, or anything at all if the file is cut short.
size_t SizeHint(std::string_view file) {
  uint32_t size = 0;
  if (file.size() >= sizeof(size)) std::memcpy(&size, &file[file.size() - 4], sizeof(size));
  return std::min<size_t>(size, file.size() * 32);
}

}  // namespace

bool IsGzip(std::string_view file) { return file.starts_with("\x1f\x8b"); }

absl::StatusOr<Bytes> Gunzip(std::string_view file) {
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) return absl::InternalError("zlib failed");
  const absl::Cleanup end = [&] { inflateEnd(&stream); };

  const auto content = std::make_shared<std::string>();
  content->reserve(SizeHint(file));
  std::vector<char> block(size_t{1} << 18);
  while (true) {
    const uInt offered = std::min<size_t>(file.size(), size_t{1} << 30);
    stream.next_in = reinterpret_cast<const Bytef*>(file.data());
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    file.remove_prefix(offered - stream.avail_in);
    content->append(block.data(), block.size() - stream.avail_out);
    if (result == Z_BUF_ERROR) return BadInput("is truncated; download or compress it again");
    if (result == Z_STREAM_END) {
      // Members may follow each other, and tape archives pad with zeros.
      if (file.find_first_not_of('\0') == std::string_view::npos) return Bytes{*content, content};
      inflateReset(&stream);
    } else if (result != Z_OK) {
      return BadInput("is damaged (", stream.msg != nullptr ? stream.msg : zError(result),
                      "); download or compress it again");
    }
  }
}

}  // namespace accrual

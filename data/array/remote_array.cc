#include "data/array/remote_array.h"

#include <algorithm>
#include <memory>

#include "common/base/status.h"
#include "data/array/idx.h"
#include "data/array/npy.h"

namespace accrual {
namespace {

// An IDX header takes at most 1 KiB, and so does the header of any NPY file that NumPy writes.
constexpr uint64_t kHeadBytes = 4096;

// The array's bytes are those of `head` after the header. A fault is left for the reader of whole
// files to name.
std::optional<Array> LayoutOf(const Bytes& head) {
  bool fortran_order = false;
  absl::StatusOr<Array> array = absl::UnknownError("");
  if (IsNpy(head.view)) array = ParseNpyHeader(head, fortran_order);
  if (IsIdx(head.view)) array = ParseIdxHeader(head);
  if (!array.ok() || fortran_order) return std::nullopt;
  return *std::move(array);
}

}  // namespace

absl::StatusOr<std::optional<RemoteArray>> RemoteArray::Open(const InputFiles& files,
                                                             const std::string& url) {
  ASSIGN_OR_RETURN(const ObjectInfo object, files.remote().Version(url));
  std::string head(std::min(object.size, kHeadBytes), '\0');
  RETURN_IF_ERROR(files.remote().Read(url, 0, head));
  std::optional<Array> layout = LayoutOf({head, nullptr});
  if (!layout) return std::nullopt;
  const uint64_t offset = head.size() - std::exchange(layout->bytes, {}).view.size();
  RETURN_IF_ERROR(Annotate(CheckSize(*layout, object.size - offset), url));
  return RemoteArray{files, url, *std::move(layout), offset};
}

absl::StatusOr<Array> RemoteArray::Fetch(int64_t first, size_t most_bytes) const {
  const int64_t row_bytes = ElementCount(layout.row_shape()) * ElementBytes(layout.type);
  Array array = layout;
  array.shape[0] =
      std::clamp<int64_t>(static_cast<int64_t>(most_bytes) / row_bytes, 1, rows() - first);
  const auto bytes = std::make_shared<std::string>(array.rows() * row_bytes, '\0');
  RETURN_IF_ERROR(files.remote().Read(url, offset + first * row_bytes, *bytes));
  array.bytes = {*bytes, bytes};
  return array;
}

}  // namespace accrual

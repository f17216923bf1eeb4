#include "worker/data/array_file.h"

#include "common/status.h"
#include "worker/data/gzip.h"
#include "worker/data/idx.h"
#include "worker/data/npy.h"

namespace accrual {
namespace {

absl::StatusOr<Array> Parse(Bytes file) {
  if (IsGzip(file.view)) {
    ASSIGN_OR_RETURN(file, Gunzip(file.view));
  }
  if (IsNpy(file.view)) return ParseNpy(file);
  if (IsIdx(file.view)) return ParseIdx(file);
  if (file.view.empty()) return BadInput("is empty; download or save it again");
  return BadInput(file.view.starts_with("PK") ? "is a zip archive, such as .npz or .pt"
                                              : "is neither an IDX nor an NPY file",
                  "; save the array with numpy.save");
}

}  // namespace

absl::StatusOr<Array> LoadArray(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Bytes file, MapFile(path));
  return Annotate(Parse(std::move(file)), path.string());
}

}  // namespace accrual

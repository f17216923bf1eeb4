#include "data/spool.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/store/object_cache.h"

namespace accrual {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 20;

}  // namespace

void Spool::Append(std::string_view bytes) {
  if (!file_.valid() && bytes.size() > budget_.bytes) OpenFile();
  // Growing by steps would hold the data twice, and leave the old copies in the heap. Capacity that
  // is never written takes only address space.
  if (!file_.valid() && pending_.size() + bytes.size() > kBlockBytes)
    pending_.reserve(SpoolBudget::kWhole);
  pending_.append(bytes);
  if (!file_.valid()) {
    budget_.bytes -= bytes.size();
  } else if (pending_.size() >= kBlockBytes) {
    Flush();
  }
}

absl::StatusOr<Bytes> Spool::Finish() && {
  if (!file_.valid()) {
    // Many small files must not use up the address space under `ulimit -v`.
    if (pending_.size() < SpoolBudget::kWhole / 8) pending_.shrink_to_fit();
    return Bytes::Of(std::move(pending_));
  }
  Flush();
  if (failed())
    return BadInput(status_.message(), "; set TMPDIR to a folder with room for the data");
  return MapFile(file_, folder_);
}

void Spool::OpenFile() {
  folder_ = TemporaryFolder();
  std::string path = folder_ + "/accrual-XXXXXX";
  file_ = FileDescriptor(mkostemp(path.data(), O_CLOEXEC));
  if (!file_.valid()) {
    spdlog::warn("{}; the unpacked data stays in memory, unless TMPDIR names another folder",
                 Printable(FileError(folder_, "write there").message()));
    budget_.bytes = SIZE_MAX;
    return;
  }
  unlink(path.c_str());
  budget_.bytes += pending_.size();
  Flush();
  pending_.shrink_to_fit();
}

void Spool::Flush() {
  if (!failed()) status_ = WriteAll(file_, pending_, folder_);
  pending_.clear();
}

}  // namespace accrual

#include "server/leader/final_model.h"

#include <absl/strings/cord.h>

#include "common/tensor/chunks.h"
#include "server/output/run_folder.h"

namespace accrual {

void SendFinalModel(const Disk& disk, const v1::Job& job, bool has_constants, PeerStream& stream) {
  const bool best = job.best().restore() && disk.Has(kBestModelFile);
  const absl::StatusOr<Bytes> file = disk.Read(best            ? kBestModelFile
                                               : has_constants ? kTrainedFile
                                                               : kModelFile);
  if (!file.ok()) return stream.Close(absl::AbortedError(file.status().message()));
  constexpr size_t kPieceBytes = kChunkElements * sizeof(float);
  for (size_t offset = 0; offset < file->view.size(); offset += kPieceBytes) {
    v1::ServerMessage message;
    message.set_model_file(absl::MakeCordFromExternal(file->view.substr(offset, kPieceBytes),
                                                      [keep_alive = *file] {}));
    if (offset + kPieceBytes >= file->view.size())
      message.set_summary(disk.Read(kSummaryFile).value_or(Bytes{}).view);
    stream.Send(std::move(message), {});
  }
  stream.Close(absl::OkStatus());
}

}  // namespace accrual

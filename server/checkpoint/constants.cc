#include "server/checkpoint/constants.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/net/tls.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"

namespace accrual {

size_t ConstantsSize(const v1::Graph& graph) {
  if (graph.constants().empty()) return 0;
  const v1::Parameter& last = *graph.constants().rbegin();
  return last.offset() + ElementCount(last.shape()) * BytesOfType(last.content().dtype());
}

bool HoldsConstants(std::string_view constants, const v1::Graph& graph) {
  return constants.size() >= ConstantsSize(graph) &&
         std::ranges::all_of(graph.constants(), [&](const v1::Parameter& constant) {
           return Sha256(BytesOf(constant, constants)) == constant.content().sha256();
         });
}

absl::StatusOr<Bytes> ReadConstants(const Disk& disk, const v1::Graph& graph) {
  if (graph.constants().empty()) return Bytes{};
  absl::StatusOr<Bytes> file = disk.Read(kConstantsFile);
  if (file.ok() && HoldsConstants(file->view, graph)) return file;
  RETURN_IF_ERROR(disk.failure());
  return BadInput(file.ok() ? disk.PathOf(kConstantsFile) + " is damaged" : file.status().message(),
                  "; it holds the model's frozen tensors, so restore it from a copy, or else the ",
                  "job must be trained again, with --overwrite");
}

}  // namespace accrual

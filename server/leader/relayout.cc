#include "server/leader/relayout.h"

#include <algorithm>
#include <map>

#include "common/base/status.h"
#include "common/net/tls.h"
#include "common/tensor/safetensors.h"
#include "server/leader/external_model.h"

namespace accrual {
namespace {

std::map<std::string, v1::Parameter> ByName(const v1::Graph& graph) {
  std::map<std::string, v1::Parameter> tensors;
  for (const v1::Parameter& tensor : TensorsOf(graph)) tensors[tensor.name()] = tensor;
  return tensors;
}

// A tensor that was a constant gets no optimizer state, and is its own average.
void MoveBuffers(std::string_view constants, const v1::Graph& graph, Checkpoint& whole) {
  v1::Manifest& manifest = whole.manifest;
  const std::map<std::string, v1::Parameter> before = ByName(manifest.graph());
  for (HostBuffer& buffer : whole.buffers) {
    const bool values = &buffer == &whole.buffers.front() ||
                        (manifest.job().has_ema() && &buffer == &whole.buffers.back());
    const HostBuffer moved = HostBuffer::Filled(graph.size(), 0);
    for (const v1::Parameter& tensor : graph.parameters()) {
      const v1::Parameter& old = before.at(tensor.name());
      float* place = moved.data() + tensor.offset();
      if (!old.has_content()) {
        std::copy_n(buffer.data() + old.offset(), static_cast<size_t>(StoredCount(old)), place);
      } else if (values) {
        Decode(old, constants, place);
      }
    }
    buffer = moved;
  }

  auto& skipped = *manifest.mutable_position()->mutable_skipped_updates();
  std::map<std::string, int64_t> skipped_by_name;
  for (const auto& [index, count] : std::exchange(skipped, {})) {
    skipped_by_name[manifest.graph().parameters(index).name()] = count;
  }
  for (int i = 0; i < graph.parameters_size(); ++i) {
    const auto found = skipped_by_name.find(graph.parameters(i).name());
    if (found != skipped_by_name.end()) skipped[i] = found->second;
  }
  manifest.clear_shard();
  manifest.mutable_shard()->set_count(1);
  manifest.mutable_shard()->set_end(graph.size());
}

}  // namespace

absl::Status MoveIntoBuffer(const std::set<std::string>& names, std::string_view constants,
                            Checkpoint& whole) {
  Tensors tensors = TensorsOf(whole.manifest.graph());
  for (v1::Parameter& tensor : tensors) {
    if (names.contains(tensor.name())) tensor.clear_content();
  }
  ASSIGN_OR_RETURN(v1::Graph graph,
                   LayOut(tensors, whole.manifest.graph().tables(), whole.manifest.job()));
  const std::map<std::string, v1::Parameter> before = ByName(whole.manifest.graph());
  for (v1::Parameter& constant : *graph.mutable_constants()) constant = before.at(constant.name());
  MoveBuffers(constants, graph, whole);
  *whole.manifest.mutable_graph() = std::move(graph);
  return absl::OkStatus();
}

std::string CarryOver(std::string_view constants, Checkpoint& whole, v1::Graph& graph) {
  const std::map<std::string, v1::Parameter> before = ByName(whole.manifest.graph());
  std::string carried;
  for (v1::Parameter& constant : *graph.mutable_constants()) {
    const v1::Parameter& old = before.at(constant.name());
    constant.set_offset(std::ssize(carried));
    if (old.has_content()) {
      *constant.mutable_content() = old.content();
      carried += BytesOf(old, constants);
    } else {
      const std::string bytes = StoredBytes(old, whole.buffers.front());
      constant.mutable_content()->set_dtype(StoredType(old));
      constant.mutable_content()->set_sha256(Sha256(bytes));
      carried += bytes;
    }
  }
  MoveBuffers(constants, graph, whole);
  return carried;
}

}  // namespace accrual

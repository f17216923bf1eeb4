#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "common/base/memory_disk.h"
#include "common/base/status.h"
#include "common/job/job.h"
#include "common/job/yaml_writer.h"
#include "common/tensor/codec.h"
#include "common/tensor/safetensors.h"
#include "model/initial_weights.h"
#include "model/job_graph.h"
#include "model/onnx/export.h"
#include "model/onnx/import.h"
#include "proto/onnx.pb.h"
#include "server/checkpoint/file.h"
#include "tests/fuzz/target.h"

namespace accrual {
namespace {

constexpr const char* kSmallJob = R"(model: {input: [2], layers: [linear: {out_features: 2}]}
data: {train: {path: x}}
optimizer: {lr: 0.1}
)";

constexpr const char* kBranchedJob = R"(model:
  input: [2, 4, 4]
  layers:
    - conv2d: {name: a, out_channels: 2, kernel_size: 3, padding: same, groups: 2, dilation: 2}
    - batch_norm
    - silu: {name: b}
    - global_avg_pool2d
    - sigmoid: {name: c}
    - multiply: {name: d, inputs: [b, c]}
    - add: {name: e, inputs: [a, d]}
    - concat: {inputs: [e, input]}
    - max_pool2d: {kernel_size: 2}
    - avg_pool2d: {kernel_size: 2}
    - reshape: {shape: [2, -1]}
    - layer_norm
    - softmax: {dim: -1}
    - relu6
    - gelu
    - flatten
    - linear: {out_features: 2}
  frozen: [a]
data: {train: {features: [x, y], labels: "z*"}, mean: [1, 2], augment: {flip: true}}
training: {push_every: epoch, compression: topk}
optimizer: &shared {type: adam, betas: [0.9, 0.99]}
local_optimizer: *shared
schedule: {type: step, step_epochs: 1}
)";

struct Model {
  v1::Graph graph;
  HostBuffer weights;
};

Model MakeModel(const std::string& job) {
  const JobFile file = ParseJob(job, "job").value();
  const v1::Graph graph = BuildGraph(file).value();
  return {graph, InitialWeights(file, graph).value()};
}

absl::Status RunJob(std::string_view text) {
  ASSIGN_OR_RETURN(const JobFile file, ParseJob(std::string(text), "job"));
  const absl::StatusOr<JobFile> stored = ParseJob(WriteYaml(file.job), "job");
  ABSL_CHECK_OK(stored.status());
  ABSL_CHECK(JobDifferences(file.job, stored->job).empty());
  return file.job.model().has_onnx() ? absl::OkStatus() : BuildGraph(file).status();
}

absl::Status ImportAndExport(std::string_view file, OnnxReading reading) {
  ASSIGN_OR_RETURN(const ImportedModel model, ImportOnnx(file, "/proc/self/nothing", {}, reading));
  ABSL_CHECK_EQ(std::ssize(model.weights.span()), model.graph.size());
  ABSL_CHECK(std::ranges::all_of(model.weights.span(), [](float x) { return std::isfinite(x); }));
  ABSL_CHECK(IsOwnExport(ExportOnnx(model.graph, model.weights, {.name = "again"}).value().file));
  return absl::OkStatus();
}

absl::Status RunOnnx(std::string_view file) {
  ImportAndExport(file, OnnxReading::kLenient).IgnoreError();
  return ImportAndExport(file, OnnxReading::kStrict);
}

// With the notes that PyTorch's exporter leaves.
std::string AsFromPyTorch(const std::string& file) {
  onnx::Model model;
  ABSL_CHECK(model.ParseFromString(file));
  model.set_producer_name("pytorch");
  const auto note = [](auto& part, std::string_view key, std::string_view value) {
    onnx::Entry& entry = *part.add_metadata();
    entry.set_key(key);
    entry.set_value(value);
  };
  std::string signature = "output: USER_OUTPUT\n";
  for (const onnx::Tensor& tensor : model.graph().initializers()) {
    absl::StrAppend(&signature, tensor.name(), ": PARAMETER target='", tensor.name(), "'\n");
  }
  note(*model.mutable_graph(), "pkg.torch.export.ExportedProgram.graph_signature", signature);
  for (onnx::Node& node : *model.mutable_graph()->mutable_nodes()) {
    std::string call = absl::StrCat("%", node.outputs(0), " : call_function[target=f](args = (");
    for (const std::string& input : node.inputs()) absl::StrAppend(&call, "%", input, ", ");
    node.clear_name();
    note(node, "pkg.torch.onnx.fx_node", call);
    note(node, "pkg.torch.onnx.name_scopes", "['', 'body.0']");
  }
  return model.SerializeAsString();
}

FuzzTarget OnnxTarget() {
  FuzzTarget target{"onnx", {}, RunOnnx};
  for (const char* job : {kSmallJob, kBranchedJob}) {
    const Model model = MakeModel(job);
    target.seeds.push_back(
        ExportOnnx(model.graph, model.weights, {.name = "seed", .scalings = {{2, 1}}})
            .value()
            .file);
    target.seeds.push_back(AsFromPyTorch(target.seeds.back()));
  }
  return target;
}

FuzzTarget SafetensorsTarget() {
  const Model model = MakeModel(kSmallJob);
  MemoryDisk disk;
  ABSL_CHECK_OK(SaveWeights(disk, "file", model.graph, model.weights));
  // A hash would stop every change.
  std::string unhashed = disk.files["file"];
  unhashed[unhashed.find("xxh3")] = 'y';
  return {"safetensors", {disk.files["file"], unhashed}, [model](std::string_view file) {
            CheckWeightsFile(file).IgnoreError();
            RETURN_IF_ERROR(ReadWeights(file, model.graph, {false, false}, model.weights));
            ABSL_CHECK(std::ranges::all_of(model.weights.span(),
                                           [](float x) { return std::isfinite(x); }));
            return absl::OkStatus();
          }};
}

// The head's checksum is mended, or no change would get past it.
absl::Status RunCheckpoint(std::string_view bytes) {
  constexpr size_t kChecksumAt = 8;
  constexpr size_t kLengthAt = 20;
  constexpr size_t kManifestAt = 24;
  const CheckpointName name;
  MemoryDisk disk;
  std::string& file = disk.files[name.path()] = bytes;
  if (uint32_t length = 0; file.size() >= kManifestAt) {
    std::memcpy(&length, &file[kLengthAt], sizeof(length));
    const uint64_t sum = Checksum(bytes.substr(kChecksumAt + sizeof(sum), size_t{length} + 8));
    std::memcpy(&file[kChecksumAt], &sum, sizeof(sum));
  }
  const absl::StatusOr<Checkpoint> checkpoint = ReadCheckpoint(disk, name);
  if (absl::IsDataLoss(checkpoint.status())) return BadInput(checkpoint.status().message());
  RETURN_IF_ERROR(checkpoint.status());
  const v1::Shard& shard = checkpoint->manifest.shard();
  ABSL_CHECK_EQ(std::ssize(checkpoint->buffers.at(0).span()), shard.end() - shard.begin());
  return absl::OkStatus();
}

FuzzTarget CheckpointTarget() {
  Checkpoint checkpoint{{}, {HostBuffer::Filled(3, 1), HostBuffer::Filled(3, 2)}};
  checkpoint.manifest.mutable_shard()->set_count(1);
  checkpoint.manifest.mutable_shard()->set_end(3);
  MemoryDisk disk;
  ABSL_CHECK_OK(WriteCheckpoint(disk, checkpoint));
  return {"checkpoint", {disk.files.begin()->second}, RunCheckpoint};
}

FuzzTarget CodecTarget() {
  constexpr size_t kCount = 100;
  constexpr std::array kEncodings = {v1::Chunk::BF16, v1::Chunk::INT8, v1::Chunk::SPARSE,
                                     v1::Chunk::SPARSE_CHANGES};
  FuzzTarget target{"codec", {}, [=](std::string_view bytes) {
                      std::vector<float> values(kCount);
                      const auto fits = [&](v1::Chunk::Encoding encoding) {
                        return Decode(encoding, bytes, values);
                      };
                      return std::ranges::count_if(kEncodings, fits) > 0 ? absl::OkStatus()
                                                                         : BadInput("no codec");
                    }};
  for (const v1::Chunk::Encoding encoding : kEncodings) {
    std::vector<float> memory(kCount);
    target.seeds.push_back(Encode({encoding, 0.1}, std::vector<float>(kCount, 1), memory));
  }
  return target;
}

}  // namespace

std::vector<FuzzTarget> ModelTargets() {
  return {OnnxTarget(),
          SafetensorsTarget(),
          {"job", {kSmallJob, kBranchedJob}, RunJob},
          CheckpointTarget(),
          CodecTarget()};
}

}  // namespace accrual

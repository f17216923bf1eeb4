// A graph's parameters as a safetensors file.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <vector>

#include "common/base/disk.h"
#include "common/tensor/host_buffer.h"
#include "proto/graph.pb.h"

namespace accrual {

// Of one element of a type that the format names, such as I64; 0 if it is not known.
int BytesOfType(std::string_view dtype);

// A tensor of the flat buffer as it is stored: in float32, apart from WORDS.
std::string StoredType(const v1::Parameter& tensor);
std::string StoredBytes(const v1::Parameter& tensor, const HostBuffer& weights);

// A constant's part of the bytes of all.
std::string_view BytesOf(const v1::Parameter& constant, std::string_view constants);
// Writes its values as the flat buffer holds a tensor of its kind.
void Decode(const v1::Parameter& constant, std::string_view constants, float* values);

// What a file has before its tensors, from the JSON that describes them.
std::string SafetensorsHeader(std::string json);

// A tied tensor is stored under each of its names. Equal weights give equal bytes. Without
// `constants`, the file leaves them out. Its metadata holds a hash of all its other bytes.
absl::Status SaveWeights(Disk& disk, std::string_view name, const v1::Graph& graph,
                         const HostBuffer& weights, std::string_view constants = {});

// A whole file, as it lies in memory.
struct WeightsFile {
  std::map<std::string, std::string_view> tensors;
  bool has_hash = false;  // One from an earlier release or another program has none.
};

// Fails with kDataLoss unless the file is whole and matches any hash that it has.
absl::StatusOr<WeightsFile> CheckWeightsFile(std::string_view file);

// How the error starts if a valid file has other tensors than the graph.
inline constexpr std::string_view kDoesNotFit = "does not fit the job's layers and their names: ";

// Reads tensors of any floating-point type into `weights`. The file must hold exactly the graph's
// parameters, apart from those that are `skipped`; the error lists every difference. It must also
// match any hash that it has.
absl::Status ReadWeights(std::string_view file, const v1::Graph& graph,
                         const std::vector<bool>& skipped, const HostBuffer& weights);
absl::StatusOr<HostBuffer> LoadWeights(const Disk& disk, std::string_view name,
                                       const v1::Graph& graph);

}  // namespace accrual

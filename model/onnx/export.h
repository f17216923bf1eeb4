#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/tensor/host_buffer.h"
#include "common/tensor/rows.h"
#include "data/scaling.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

inline constexpr std::string_view kOnnxProducer = "accrual";

struct ExportOptions {
  std::string name;
  std::vector<Scaling> scalings = {};
  std::vector<double> offsets = {};  // With any, the input is float64.
  v1::Preprocessing preprocessing = {};
  RowSet tables = {};  // The rows of an embedding layer.
  // A model of over 2 GB keeps its weights in this file beside it: the flat buffer as it is.
  std::string external_file = {};
};

struct ExportedModel {
  std::string file;
  bool external = false;
};

// For inference, with a batch of any size. It takes unscaled examples.
absl::StatusOr<ExportedModel> ExportOnnx(const v1::Graph& graph, const HostBuffer& weights,
                                         const ExportOptions& options);

// Whether ExportOnnx wrote the file.
bool IsOwnExport(std::string_view file);

}  // namespace accrual

// The state of an import: what each of the file's values has become.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/graph_builder.h"
#include "model/onnx/constant.h"
#include "model/onnx/import.h"
#include "proto/onnx.pb.h"

namespace accrual::onnx {

// Stands for a batch of any size: a prime that no shape has, and that float32 holds exactly.
inline constexpr int64_t kAnyBatch = 1'000'003;

// Whether an exporter generated the name.
bool IsExportersName(std::string_view name);

class Translation {
 public:
  // `model` must outlive it. `batch` stands for the batch's size in the file's arithmetic on
  // shapes.
  Translation(const Model& model, std::filesystem::path folder, const std::string& input,
              int64_t batch, GraphBuilder builder, OnnxReading reading);

  const Model& model() const { return model_; }
  bool strict() const { return strict_; }
  int64_t opset() const { return opset_; }
  int64_t batch() const { return batch_; }

  // The nodes that the output depends on, in order.
  const std::vector<const Node*>& live_nodes() const { return live_; }
  // Whether the value depends on the input's content.
  bool IsDynamic(const std::string& name) const { return dynamic_.contains(name); }
  bool IsKnown(const std::string& name) const;
  // Null unless exactly one input of a live node, and no output of the model, is this value.
  const Node* SoleReader(const std::string& name) const;

  // Input number `index` of a node: as one of the builder's values, or as a constant.
  absl::StatusOr<int> ValueAt(const Node& node, int index) const;
  absl::StatusOr<std::optional<Constant>> OptionalAt(const Node& node, int index);
  absl::StatusOr<Constant> ConstantAt(const Node& node, int index);
  Shape ShapeOf(int value) const { return builder_.ShapeOf(value); }
  Shape ShapeWithBatch(int value) const;

  // `tensors` are the layer's parameters, in the order of Node.parameters.
  absl::StatusOr<int> Add(const v1::Layer& layer, const std::vector<int>& inputs,
                          const std::vector<Constant>& tensors = {});
  // Makes a value of the constant, with the rank of `like`.
  absl::StatusOr<int> AddConstant(const Constant& constant, int like);
  // Each defines the node's first output.
  void Bind(const Node& node, int value) { values_[node.outputs(0)] = value; }
  absl::Status FoldNode(const Node& node);

  void Warn(const std::string& text) { warnings_.insert(text); }
  std::vector<std::string> warnings() const { return {warnings_.begin(), warnings_.end()}; }

  // Null if the file has none of that name.
  const Tensor* Initializer(const std::string& name) const;
  // The layers' tensors, by the names of their parameters.
  const std::map<std::string, Constant>& parameters() const { return parameters_; }
  // The names of the constants that come from initializers, and were used outside any layer.
  const std::set<std::string>& outside_layers() const { return outside_layers_; }

  // Both need a whole translation.
  absl::StatusOr<v1::Graph> Finish() const;
  HostBuffer Weights(const v1::Graph& graph) const;

 private:
  void FindLiveNodes(const std::string& input);
  absl::Status Claim(const Constant& tensor, v1::Parameter& parameter);

  const Model& model_;
  const Graph& file_;
  const bool strict_;
  ModelFolder folder_;
  const int64_t batch_;
  int64_t opset_ = 0;
  GraphBuilder builder_;
  std::vector<const Node*> live_;
  std::multimap<std::string, const Node*> readers_;
  std::set<std::string> dynamic_;
  std::map<std::string, const Tensor*> initializers_;
  std::map<std::string, Constant> constants_;
  int64_t spare_elements_ = int64_t{1} << 26;  // For constants that are not in the file.
  std::map<std::string, int> values_;
  std::map<std::string, Constant> parameters_;
  std::set<std::string> outside_layers_;
  std::set<std::string> warnings_;
};

// The error for a tensor that is read in two places.
absl::Status SharedTensor(std::string_view name);

}  // namespace accrual::onnx

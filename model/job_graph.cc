#include "model/job_graph.h"

#include <absl/strings/str_join.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "common/job/tables.h"
#include "common/tensor/graph.h"
#include "model/graph_builder.h"
#include "model/onnx/import.h"

namespace accrual {
namespace {

// Class numbers are stored as float32, which is exact up to this.
constexpr int64_t kMaxClasses = int64_t{1} << 24;

struct Wiring {
  std::string name;
  std::vector<std::string> inputs;
};

Wiring WiringOf(const v1::Layer& layer) {
  const auto& kind = layer.GetReflection()->GetMessage(
      layer, v1::Layer::descriptor()->FindFieldByNumber(layer.kind_case()));
  const auto field = [&](std::string_view key) {
    return kind.GetDescriptor()->FindFieldByName(key);
  };
  const auto inputs = kind.GetReflection()->GetRepeatedFieldRef<std::string>(kind, field("inputs"));
  return {kind.GetReflection()->GetString(kind, field("name")), {inputs.begin(), inputs.end()}};
}

// A layer without a name gets its index, as in torch.nn.Sequential.
std::string NameOf(const Wiring& wiring, int index) {
  return wiring.name.empty() ? absl::StrCat(index) : wiring.name;
}

// Lets layers refer to each other by name.
class LayerList {
 public:
  explicit LayerList(GraphBuilder& builder) : builder_(builder) {}

  absl::Status Add(const v1::Layer& layer, int index) {
    const Wiring wiring = WiringOf(layer);
    std::vector<int> inputs;
    for (const std::string& name : wiring.inputs) {
      ASSIGN_OR_RETURN(inputs.emplace_back(), Find(name));
    }
    if (inputs.empty()) inputs = {builder_.last()};
    for (const int input : inputs) unread_.erase(input);
    RETURN_IF_ERROR(builder_.Add(layer, NameOf(wiring, index), inputs).status());
    NoteLatest(wiring.name, index);
    return absl::OkStatus();
  }

  // For the layer that the builder has added last.
  void NoteLatest(const std::string& name, int index) {
    unread_[builder_.last()] = index;
    if (!name.empty() && !values_.emplace(name, builder_.last()).second) ambiguous_.insert(name);
  }

  // The index of a layer before the last whose output nothing reads.
  std::optional<int> FirstUnread() const {
    return unread_.size() > 1 ? std::optional(unread_.begin()->second) : std::nullopt;
  }

 private:
  absl::StatusOr<int> Find(const std::string& name) const {
    if (ambiguous_.contains(name)) return BadInput("'", name, "' names two things; rename a layer");
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    std::vector<std::string> names;
    names.reserve(values_.size());
    for (const auto& [known, value] : values_) names.push_back(known);
    return BadInput("no earlier layer is named '", name, "'; ", Suggest(name, names));
  }

  GraphBuilder& builder_;
  std::map<std::string, int> values_ = {{"input", 0}};
  std::set<std::string> ambiguous_;
  std::map<int, int> unread_;  // From a value to its layer's index.
};

// A builder with the model's input, and with its embedding layer if it has one.
absl::StatusOr<GraphBuilder> Begin(const JobFile& file, const v1::Preprocessing& columns) {
  const v1::Model& model = file.job.model();
  const std::string place = file.locations.Describe("model.input");
  Shape input = ToShape(model.input());
  if (FollowsColumns(file.job)) {
    if (InputsOfColumns(columns).empty()) {
      return BadInput(place, ": follows from a table's columns, but they are not known here; give ",
                      "it, and use no embedding layer");
    }
    // The table's reader compares it with any that the job gives.
    input = {InputCount(columns)};
  }
  if (!HasEmbedding(file.job)) return Annotate(GraphBuilder::Create(input), place);
  const Wiring wiring = WiringOf(model.layers(0));
  const std::string layer = file.locations.Describe("model.layers.0");
  if (!wiring.inputs.empty() && wiring.inputs != std::vector<std::string>{"input"}) {
    return BadInput(layer, ": an embedding reads all categorical columns; remove its `inputs`");
  }
  std::vector<std::string> names;
  for (const ColumnInputs& column : InputsOfColumns(columns)) {
    if (column.Is(v1::ColumnEncoding::EMBEDDED)) names.push_back(column.encoding->name());
  }
  return Annotate(GraphBuilder::WithEmbedding(model.layers(0), NameOf(wiring, 0), names, input[0]),
                  layer);
}

absl::StatusOr<v1::Graph> FromLayers(const JobFile& file, const v1::Preprocessing& columns) {
  const v1::Model& model = file.job.model();
  const auto place = [&](int index) {
    return file.locations.Describe(absl::StrCat("model.layers.", index));
  };
  ASSIGN_OR_RETURN(GraphBuilder builder, Begin(file, columns));
  LayerList layers(builder);
  const bool embeds = HasEmbedding(file.job);
  if (embeds) layers.NoteLatest(model.layers(0).embedding().name(), 0);
  for (int i = embeds ? 1 : 0; i < model.layers_size(); ++i) {
    RETURN_IF_ERROR(Annotate(layers.Add(model.layers(i), i), place(i)));
  }
  if (const std::optional<int> index = layers.FirstUnread()) {
    return BadInput(place(*index), ": nothing reads its output; name it in a later layer's ",
                    "`inputs`, or remove it");
  }
  return builder.Finish();
}

// From a parameter's name to the reason.
using Untrainable = std::map<std::string, std::string>;

absl::Status CheckNoneLeft(const Untrainable& untrainable) {
  if (untrainable.empty()) return absl::OkStatus();
  std::vector<std::string> names;
  for (const auto& [name, reason] : untrainable) {
    if (reason == untrainable.begin()->second) names.push_back(name);
  }
  return BadInput("cannot train ", absl::StrJoin(names, ", "), ": ", untrainable.begin()->second,
                  ". Name such a parameter in model.frozen to hold it constant, or train the ",
                  "model in PyTorch, as docs/python.md shows");
}

bool TrainsAnything(const v1::Graph& graph) {
  return !graph.tables().empty() || std::ranges::any_of(graph.parameters(), IsTrained);
}

// Takes those that it freezes out of `untrainable`.
absl::Status Freeze(const v1::Model& model, v1::Graph& graph, Untrainable& untrainable) {
  v1::Graph named;
  *named.mutable_parameters() = graph.parameters();
  for (const auto& [name, reason] : untrainable) named.add_parameters()->set_name(name);
  ASSIGN_OR_RETURN(const std::vector<bool> frozen, PickTensors(named, model.frozen()));
  for (int i = 0; i < named.parameters_size(); ++i) {
    if (!frozen[i]) continue;
    untrainable.erase(named.parameters(i).name());
    if (i < graph.parameters_size()) graph.mutable_parameters(i)->set_frozen(true);
  }
  for (const v1::Node& node : graph.nodes()) {
    if (!node.layer().has_batch_norm()) continue;
    const int variance = node.parameters(node.parameters_size() - 1);
    if (frozen[variance] != frozen[node.parameters(node.parameters_size() - 2)]) {
      return BadInput("parts ", graph.parameters(variance).name(),
                      " from its mean; freeze both or neither");
    }
  }
  if (model.frozen().empty() || TrainsAnything(graph)) return absl::OkStatus();
  return BadInput("leaves nothing to train; spare a layer, as in [\"!fc\"]");
}

absl::Status CheckOutput(const v1::Graph& graph, v1::Job::Loss loss) {
  const Shape output = OutputShape(graph);
  if (!TrainsAnything(graph)) {
    return BadInput("has nothing to train; add a linear layer");
  }
  if (loss != v1::Job::CROSS_ENTROPY) return absl::OkStatus();
  if (output.size() != 1) {
    return BadInput("cross_entropy needs one output for each class, but the last layer gives ",
                    FormatShape(output), "; end with flatten and linear");
  }
  if (output[0] < 2 || output[0] > kMaxClasses) {
    return BadInput("cross_entropy needs 2 to ", FormatCount(kMaxClasses), " outputs, not ",
                    output[0], "; for one output, use `loss: bce_with_logits` or `loss: mse`");
  }
  return absl::OkStatus();
}

// The keys whose lengths follow from the model's shapes.
absl::Status CheckCounts(const JobFile& file, const v1::Graph& graph) {
  const v1::Job& job = file.job;
  const auto error = [&](std::string_view key, const auto&... parts) {
    return BadInput(file.locations.Describe(key), ": ", parts...);
  };
  const int64_t channels = graph.input_shape(0);
  for (const auto& [key, count] :
       {std::pair{"data.mean", job.data().mean_size()}, {"data.std", job.data().std_size()}}) {
    if (count <= 1 || count == channels) continue;
    return error(key, "has ", count, " values; give one, or one for each of the ", channels,
                 " channels of model.input");
  }
  const int64_t outputs = ElementCount(OutputShape(graph));
  if (!job.class_weights().empty() && job.class_weights_size() != outputs) {
    return error("class_weights", "has ", job.class_weights_size(),
                 " values; give one for each of the model's ", outputs, " classes");
  }
  if (job.best().metric() == "auc" && ClassCount(job, graph) != 2) {
    return error("best.metric", "only a model of two classes has an auc; choose another");
  }
  if (job.best().metric() == "accuracy" && job.loss() == v1::Job::MSE) {
    return error("best.metric", "`loss: mse` has no accuracy; choose loss");
  }
  if (const int count = job.data().classes_size(); count > 0 && count != ClassCount(job, graph)) {
    if (ClassCount(job, graph) == 0) return error("data.classes", "this loss has none; remove it");
    return error("data.classes", "has ", count, " names; give one for each of the model's ",
                 ClassCount(job, graph), " classes");
  }
  if (graph.input_shape_size() != 3 && (job.data().has_resize() || job.data().has_augment())) {
    return error(job.data().has_resize() ? "data.resize" : "data.augment",
                 "needs a model.input of [channels, height, width]; remove it");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Graph> Build(const JobFile& file, const v1::Preprocessing& columns,
                                std::vector<std::string>* warnings, OnnxReading reading) {
  const v1::Model& model = file.job.model();
  const std::string place =
      file.locations.Describe(model.has_onnx() ? "model.onnx" : "model.layers");
  const auto warn = [&](const auto&... parts) {
    if (warnings != nullptr) warnings->push_back(absl::StrCat(place, ": ", parts...));
  };
  v1::Graph graph;
  Untrainable untrainable;
  if (model.has_onnx()) {
    ASSIGN_OR_RETURN(ImportedModel imported, Annotate(ImportJobModel(file.job, reading), place));
    for (const std::string& text : imported.warnings) warn(text);
    graph = std::move(imported.graph);
    untrainable = std::move(imported.untrainable);
  } else {
    ASSIGN_OR_RETURN(graph, FromLayers(file, columns));
  }
  RETURN_IF_ERROR(
      Annotate(Freeze(model, graph, untrainable), file.locations.Describe("model.frozen")));
  if (reading == OnnxReading::kStrict) RETURN_IF_ERROR(Annotate(CheckNoneLeft(untrainable), place));
  RETURN_IF_ERROR(Annotate(CheckOutput(graph, file.job.loss()), place));
  RETURN_IF_ERROR(CheckCounts(file, graph));
  const v1::Node& last = *graph.nodes().rbegin();
  if (file.job.loss() != v1::Job::MSE &&
      (last.layer().has_softmax() || last.layer().has_sigmoid())) {
    warn("the model ends in ", KindOf(last), ", and the loss applies its own; remove that layer");
  }
  RETURN_IF_ERROR(Annotate(ResolveTables(file.job, graph), file.locations.Describe("")));
  return graph;
}

}  // namespace

absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file, std::vector<std::string>* warnings,
                                     OnnxReading reading) {
  return Build(file, {}, warnings, reading);
}

absl::StatusOr<v1::Graph> BuildGraph(const JobFile& file, const v1::Preprocessing& columns,
                                     std::vector<std::string>* warnings) {
  return Build(file, columns, warnings, OnnxReading::kStrict);
}

absl::StatusOr<std::vector<bool>> PickTensors(
    const v1::Graph& graph, const google::protobuf::RepeatedPtrField<std::string>& patterns) {
  std::vector<bool> picked(graph.parameters_size(),
                           !patterns.empty() && patterns[0].starts_with('!'));
  for (const std::string& pattern : patterns) {
    const bool negated = pattern.starts_with('!');
    const std::string glob = pattern.substr(negated ? 1 : 0);
    std::set<std::string> layers;
    bool matched = false;
    for (int i = 0; i < graph.parameters_size(); ++i) {
      const std::string& name = graph.parameters(i).name();
      layers.insert(name.substr(0, name.find('.')));
      if (name == glob || fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
          fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0) {
        picked[i] = !negated;
        matched = true;
      }
    }
    if (!matched) {
      return BadInput("'", glob, "' names no tensor that `accrual check` lists; ",
                      Suggest(glob, {layers.begin(), layers.end()}));
    }
  }
  return picked;
}

}  // namespace accrual

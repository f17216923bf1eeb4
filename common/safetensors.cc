#include "common/safetensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/files.h"
#include "common/shape.h"
#include "common/status.h"

namespace accrual {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

// Returns what is wrong with the tensor, or nothing once it is copied. May throw Json::exception.
std::string CopyTensor(const Json& entry, std::string_view data, const v1::Parameter& parameter,
                       const Floats& weights) {
  const auto shape = entry.at("shape").get<Shape>();
  if (shape != ToShape(parameter.shape())) {
    return absl::StrCat("has shape ", FormatShape(shape), " where the model has ",
                        FormatShape(parameter.shape()));
  }
  if (const auto type = entry.at("dtype").get<std::string>(); type != "F32") {
    return absl::StrCat("is ", type, " (save it as float32)");
  }
  const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
  const auto end = entry.at("data_offsets").at(1).get<uint64_t>();
  const std::span<float> values = weights.span().subspan(parameter.offset(), ElementCount(shape));
  if (begin > end || end > data.size() || end - begin != values.size_bytes()) {
    return "is truncated (copy or save the file again)";
  }
  std::memcpy(values.data(), data.data() + begin, values.size_bytes());
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    return "holds NaN or infinity";
  }
  return "";
}

absl::StatusOr<Floats> ParseWeights(std::string_view file, const v1::Graph& graph) {
  uint64_t length = 0;
  if (file.size() >= sizeof(length)) std::memcpy(&length, file.data(), sizeof(length));
  if (length == 0 || length > kMaxHeaderBytes || length > file.size() - sizeof(length)) {
    return BadInput("is truncated or not a safetensors file; write one with ",
                    "safetensors.torch.save_file(model.state_dict(), path)");
  }
  file.remove_prefix(sizeof(length));
  Floats weights = Floats::Filled(graph.size(), 0);
  std::vector<std::string> problems;
  try {
    auto header = Json::parse(file.substr(0, length)).get<Json::object_t>();
    header.erase("__metadata__");
    for (const v1::Parameter& parameter : graph.parameters()) {
      const auto entry = header.extract(parameter.name());
      const std::string problem =
          entry ? CopyTensor(entry.mapped(), file.substr(length), parameter, weights)
                : "is missing";
      if (!problem.empty()) problems.push_back(absl::StrCat(parameter.name(), " ", problem));
    }
    for (const auto& [name, entry] : header) problems.push_back(name + " is not in the model");
  } catch (const Json::exception& error) {
    return BadInput("has a damaged header (", error.what(), "); copy or save the file again");
  }
  if (!problems.empty()) {
    return BadInput("does not fit the job's layers and their names: ",
                    absl::StrJoin(problems, "; "));
  }
  return weights;
}

}  // namespace

absl::Status SaveWeights(Disk& disk, std::string_view name, const v1::Graph& graph,
                         const Floats& weights) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  std::vector<std::string_view> parts(2);  // The header's length and text come first.
  size_t offset = 0;
  for (const v1::Parameter& parameter : graph.parameters()) {
    const size_t bytes = ElementCount(parameter.shape()) * sizeof(float);
    header[parameter.name()] = {{"dtype", "F32"},
                                {"shape", ToShape(parameter.shape())},
                                {"data_offsets", {offset, offset + bytes}}};
    parts.emplace_back(reinterpret_cast<const char*>(weights.data() + parameter.offset()), bytes);
    offset += bytes;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  parts[0] = {reinterpret_cast<const char*>(&length), sizeof(length)};
  parts[1] = text;
  return disk.Write(name, parts);
}

absl::StatusOr<Floats> LoadWeights(const std::filesystem::path& path, const v1::Graph& graph) {
  ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  return Annotate(ParseWeights(file.view, graph), path.string());
}

}  // namespace accrual

#include "common/tensor/safetensors.h"

#include <hwy/base.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/tensor/shape.h"

namespace accrual {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

constexpr int kMaxHeaderDepth = 16;  // The format needs three levels.

// What comes before the hash's digits.
constexpr std::string_view kHashMark = R"("__metadata__":{"format":"pt","xxh3":")";
// Stands for the digits while they are computed.
constexpr std::string_view kBlankHash = "0000000000000000";
// How SaveWeights begins a tensor's entry. The safetensors library begins with the type.
constexpr std::string_view kOwnEntry = R"(:{"data_offsets":)";
constexpr std::string_view kWrongHash =
    "is damaged or truncated: it does not match its hash; restore it from a copy";

std::string HashOf(const std::vector<std::string_view>& parts) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_64bits_reset(state.get());
  for (const std::string_view part : parts)
    XXH3_64bits_update(state.get(), part.data(), part.size());
  return absl::StrCat(absl::Hex(XXH3_64bits_digest(state.get()), absl::kZeroPad16));
}

enum class Hash : uint8_t { kNone, kRight, kWrong };

// A program that edits the tensors may carry the metadata over, and that hash means nothing.
Hash CheckHash(std::string_view file, std::string_view header) {
  const size_t mark = header.find(kHashMark);
  if (mark == std::string_view::npos || header.find(kOwnEntry) == std::string_view::npos)
    return Hash::kNone;
  const size_t begin = sizeof(uint64_t) + mark + kHashMark.size();
  const std::string_view digits = file.substr(begin, kBlankHash.size());
  return digits == HashOf({file.substr(0, begin), kBlankHash, file.substr(begin + digits.size())})
             ? Hash::kRight
             : Hash::kWrong;
}

// Its JSON. Empty if the file is too short for that.
std::string_view HeaderOf(std::string_view file) {
  uint64_t length = 0;
  if (file.size() < sizeof(length)) return {};
  std::memcpy(&length, file.data(), sizeof(length));
  if (length > kMaxHeaderBytes || length > file.size() - sizeof(length)) return {};
  return file.substr(sizeof(length), length);
}

// Returns whether there were just enough bytes.
template <typename T>
bool Convert(std::string_view bytes, std::span<float> values) {
  if (bytes.size() != values.size() * sizeof(T)) return false;
  for (size_t i = 0; i < values.size(); ++i) {
    T value;
    std::memcpy(static_cast<void*>(&value), &bytes[i * sizeof(T)], sizeof(T));
    values[i] = hwy::ConvertScalarTo<float>(value);
  }
  return true;
}

// Null unless it is a floating-point type.
auto ConverterOf(std::string_view type) {
  return type == "F32"    ? Convert<float>
         : type == "F16"  ? Convert<hwy::float16_t>
         : type == "BF16" ? Convert<hwy::bfloat16_t>
         : type == "F64"  ? Convert<double>
                          : nullptr;
}

// Returns what is wrong with the tensor, or nothing once it is copied. May throw Json::exception.
std::string CopyTensor(const Json& entry, std::string_view data, const v1::Parameter& parameter,
                       const HostBuffer& weights) {
  const auto shape = entry.at("shape").get<Shape>();
  if (shape != ToShape(parameter.shape())) {
    return absl::StrCat("has shape ", FormatShape(shape), " where the model has ",
                        FormatShape(parameter.shape()));
  }
  const auto type = entry.at("dtype").get<std::string>();
  const auto convert = ConverterOf(type);
  if (convert == nullptr) return absl::StrCat("is ", type, " (save it as float32)");
  const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
  const auto end = entry.at("data_offsets").at(1).get<uint64_t>();
  const std::span<float> values = weights.span().subspan(parameter.offset(), ElementCount(shape));
  if (begin > end || end > data.size() || !convert(data.substr(begin, end - begin), values)) {
    return "is truncated (copy or save the file again)";
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    return "holds NaN or infinity";
  }
  return "";
}

// May throw Json::exception.
absl::StatusOr<Json::object_t> ParseHeader(std::string_view text) {
  struct TooDeep {};
  const auto limit_depth = [](int depth, Json::parse_event_t, Json& value) {
    if (depth > kMaxHeaderDepth) throw TooDeep();
    // A header's numbers are integers, and converting a large float to one is undefined.
    if (value.is_number_float()) value = nullptr;
    return true;
  };
  try {
    return Json::parse(text, limit_depth).get<Json::object_t>();
  } catch (TooDeep) {
    return BadInput("has a header nested more than ", kMaxHeaderDepth, " deep; save it again");
  }
}

std::string FromWords(const float* words, size_t bytes) {
  std::string result(bytes, '\0');
  for (size_t i = 0; i < bytes; ++i) {
    const auto word = static_cast<uint16_t>(std::clamp(words[i / 2], 0.0F, 65535.0F));
    result[i] = static_cast<char>(word >> (i % 2 * 8));
  }
  return result;
}

}  // namespace

int BytesOfType(std::string_view dtype) {
  const auto among = [&](std::initializer_list<std::string_view> types) {
    return std::ranges::find(types, dtype) != types.end();
  };
  if (among({"BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"})) return 1;
  if (among({"U16", "I16", "F16", "BF16"})) return 2;
  if (among({"U32", "I32", "F32"})) return 4;
  return among({"U64", "I64", "F64", "C64"}) ? 8 : 0;
}

std::string StoredType(const v1::Parameter& tensor) {
  return tensor.kind() == v1::Parameter::WORDS ? tensor.dtype() : "F32";
}

std::string StoredBytes(const v1::Parameter& tensor, const HostBuffer& weights) {
  const float* values = weights.data() + tensor.offset();
  const size_t size = ElementCount(tensor.shape()) * BytesOfType(StoredType(tensor));
  if (tensor.kind() == v1::Parameter::WORDS) return FromWords(values, size);
  return {reinterpret_cast<const char*>(values), size};
}

std::string_view BytesOf(const v1::Parameter& constant, std::string_view constants) {
  return constants.substr(constant.offset(),
                          ElementCount(constant.shape()) * BytesOfType(constant.content().dtype()));
}

void Decode(const v1::Parameter& constant, std::string_view constants, float* values) {
  const std::string_view bytes = BytesOf(constant, constants);
  if (constant.kind() != v1::Parameter::WORDS) {
    ConverterOf(constant.content().dtype())(
        bytes, {values, static_cast<size_t>(ElementCount(constant.shape()))});
    return;
  }
  for (size_t i = 0; i < bytes.size(); i += 2) {
    uint16_t word = 0;
    std::memcpy(&word, &bytes[i], std::min<size_t>(2, bytes.size() - i));
    values[i / 2] = word;
  }
}

std::string SafetensorsHeader(std::string json) {
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

absl::Status SaveWeights(Disk& disk, std::string_view name, const v1::Graph& graph,
                         const HostBuffer& weights, std::string_view constants) {
  Json header = {{"__metadata__", {{"format", "pt"}, {"xxh3", kBlankHash}}}};
  std::vector<std::string_view> parts(1);  // The header comes first.
  std::deque<std::string> unpacked;
  const auto type_of = [](const v1::Parameter& tensor) {
    return tensor.has_content() ? tensor.content().dtype() : StoredType(tensor);
  };
  // The widest types first, so that every tensor is aligned.
  std::multimap<int, const v1::Parameter*, std::greater<>> by_width;
  for (const auto* list : {&graph.parameters(), &graph.constants()}) {
    for (const v1::Parameter& tensor : *list)
      by_width.emplace(BytesOfType(type_of(tensor)), &tensor);
    if (constants.empty()) break;
  }
  size_t offset = 0;
  for (const auto& [width, parameter] : by_width) {
    const size_t size = ElementCount(parameter->shape()) * width;
    const std::string_view bytes =
        parameter->has_content() ? BytesOf(*parameter, constants)
        : parameter->kind() == v1::Parameter::WORDS
            ? unpacked.emplace_back(StoredBytes(*parameter, weights))
            : weights.bytes().substr(parameter->offset() * sizeof(float), size);
    for (int i = 0; i <= parameter->aliases_size(); ++i) {
      header[i == 0 ? parameter->name() : parameter->aliases(i - 1)] = {
          {"dtype", type_of(*parameter)},
          {"shape", ToShape(parameter->shape())},
          {"data_offsets", {offset, offset + size}}};
      parts.push_back(bytes);
      offset += size;
    }
  }
  std::string text = SafetensorsHeader(header.dump());
  parts[0] = text;
  HashOf(parts).copy(&text[text.find(kHashMark) + kHashMark.size()], kBlankHash.size());
  return disk.Write(name, parts);
}

absl::StatusOr<WeightsFile> CheckWeightsFile(std::string_view file) {
  absl::Status malformed = absl::DataLossError(
      "is damaged: its header does not describe its bytes; restore it from a copy");
  const std::string_view text = HeaderOf(file);
  if (text.empty()) return malformed;
  const Hash hash = CheckHash(file, text);
  if (hash == Hash::kWrong) return absl::DataLossError(kWrongHash);
  const std::string_view data = file.substr(sizeof(uint64_t) + text.size());
  WeightsFile weights{{}, hash == Hash::kRight};
  try {
    absl::StatusOr<Json::object_t> header = ParseHeader(text);
    if (!header.ok()) return malformed;
    const auto metadata = header->extract("__metadata__");
    // The damage is in the hash's own key.
    if (!weights.has_hash && text.find(kOwnEntry) != std::string_view::npos && metadata &&
        metadata.mapped() != Json{{"format", "pt"}}) {
      return malformed;
    }
    size_t bytes = 0;
    for (const auto& [name, entry] : *header) {
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
      if (begin > end || end > data.size()) return malformed;
      weights.tensors[name] = data.substr(begin, end - begin);
      bytes += end - begin;
    }
    if (bytes != data.size()) return malformed;
  } catch (const Json::exception&) {
    return malformed;
  }
  return weights;
}

absl::Status ReadWeights(std::string_view file, const v1::Graph& graph,
                         const std::vector<bool>& skipped, const HostBuffer& weights) {
  const std::string_view text = HeaderOf(file);
  if (text.empty()) {
    return BadInput("is truncated or not a safetensors file; write one with ",
                    "safetensors.torch.save_file(model.state_dict(), path)");
  }
  const std::string_view data = file.substr(sizeof(uint64_t) + text.size());
  std::vector<std::string> problems;
  try {
    ASSIGN_OR_RETURN(Json::object_t header, ParseHeader(text));
    header.erase("__metadata__");
    for (int i = 0; i < graph.parameters_size(); ++i) {
      const v1::Parameter& parameter = graph.parameters(i);
      const auto entry = header.extract(parameter.name());
      if (skipped[i]) continue;
      const std::string problem =
          entry ? CopyTensor(entry.mapped(), data, parameter, weights) : "is missing";
      if (!problem.empty()) problems.push_back(absl::StrCat(parameter.name(), " ", problem));
    }
    for (const auto& [name, entry] : header) {
      // PyTorch's batch norm counts its steps, and with a momentum never reads the count.
      if (!name.ends_with("num_batches_tracked")) problems.push_back(name + " is not in the model");
    }
  } catch (const Json::exception& error) {
    return BadInput("has a damaged header (", error.what(), "); copy or save the file again");
  }
  if (CheckHash(file, text) == Hash::kWrong) return BadInput(kWrongHash);
  return problems.empty() ? absl::OkStatus() : BadInput(kDoesNotFit, absl::StrJoin(problems, "; "));
}

absl::StatusOr<HostBuffer> LoadWeights(const Disk& disk, std::string_view name,
                                       const v1::Graph& graph) {
  ASSIGN_OR_RETURN(const Bytes file, disk.Read(name));
  HostBuffer weights = HostBuffer::Filled(graph.size(), 0);
  RETURN_IF_ERROR(
      Annotate(ReadWeights(file.view, graph, std::vector<bool>(graph.parameters_size()), weights),
               disk.PathOf(name)));
  return weights;
}

}  // namespace accrual

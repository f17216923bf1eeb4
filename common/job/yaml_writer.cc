#include "common/job/yaml_writer.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <vector>

#include "proto/rule.pb.h"

namespace accrual {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

std::vector<const Field*> SetFields(const Message& message) {
  std::vector<const Field*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

std::string FormatInteger(int64_t value, const Field* field) {
  const v1::Rule& rule = field->options().GetExtension(v1::rule);
  if (static_cast<double>(value) < rule.min()) {
    for (const v1::Rule::Word& word : rule.words()) {
      if (word.value() == value) return word.word();
    }
  }
  return absl::StrCat(value);
}

std::string FormatNumber(double value) {
  std::string text = fmt::format("{}", value);
  // YAML 1.1 readers, such as PyYAML, take 1e-08 for text and 1.0e-08 for a number.
  if (const size_t e = text.find('e'); e != std::string::npos && text.find('.') > e) {
    text.insert(e, ".0");
  }
  return text;
}

// `index` matters only for a repeated field.
std::string FormatScalar(const Message& message, const Field* field, int index) {
  const Reflection* reflection = message.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return field->is_repeated() ? (reflection->*repeated)(message, field, index)
                                : (reflection->*single)(message, field);
  };
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return FormatInteger(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32), field);
    case Field::CPPTYPE_INT64:
      return FormatInteger(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64), field);
    case Field::CPPTYPE_DOUBLE:
      return FormatNumber(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case Field::CPPTYPE_BOOL:
      return get(&Reflection::GetBool, &Reflection::GetRepeatedBool) ? "true" : "false";
    case Field::CPPTYPE_ENUM:
      return absl::AsciiStrToLower(get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name());
    default:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
  }
}

std::vector<std::string> FormatList(const Message& message, const Field* field) {
  std::vector<std::string> items(message.GetReflection()->FieldSize(message, field));
  for (int i = 0; std::cmp_less(i, items.size()); ++i) items[i] = FormatScalar(message, field, i);
  return items;
}

// A single name or path is written as a scalar.
bool IsList(const Message& message, const Field* field) {
  return field->is_repeated() && (field->cpp_type() != Field::CPPTYPE_STRING ||
                                  message.GetReflection()->FieldSize(message, field) > 1);
}

bool IsByName(const Field* field) { return field->options().GetExtension(v1::rule).by_name(); }

std::string NameOf(const Message& item) {
  return FormatScalar(item, item.GetDescriptor()->FindFieldByName("name"), 0);
}

void Emit(const Message& message, YAML::Emitter& out, bool with_name = true) {
  const Reflection* reflection = message.GetReflection();
  const bool choice = message.GetDescriptor()->oneof_decl_count() == 1;
  out << YAML::BeginMap;
  for (const Field* field : SetFields(message)) {
    if (!with_name && field->name() == "name") continue;
    out << YAML::Key << std::string(field->name()) << YAML::Value;
    if (field->message_type() == nullptr) {
      const bool list = IsList(message, field);
      if (list) out << YAML::Flow << YAML::BeginSeq;
      for (int i = 0; i < (list ? reflection->FieldSize(message, field) : 1); ++i) {
        if (field->cpp_type() == Field::CPPTYPE_STRING) out << YAML::DoubleQuoted;
        out << FormatScalar(message, field, i);
      }
      if (list) out << YAML::EndSeq;
    } else if (IsByName(field)) {
      out << YAML::BeginMap;
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        const Message& item = reflection->GetRepeatedMessage(message, field, i);
        out << YAML::Key << YAML::DoubleQuoted << NameOf(item) << YAML::Value;
        Emit(item, out, /*with_name=*/false);
      }
      out << YAML::EndMap;
    } else if (field->is_repeated()) {
      out << YAML::BeginSeq;
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        Emit(reflection->GetRepeatedMessage(message, field, i), out);
      }
      out << YAML::EndSeq;
    } else {
      if (choice) out << YAML::Flow;
      Emit(reflection->GetMessage(message, field), out);
    }
  }
  out << YAML::EndMap;
}

void CollectKeys(const Message& message, const std::string& prefix,
                 std::map<std::string, std::string>& keys) {
  const Reflection* reflection = message.GetReflection();
  for (const Field* field : SetFields(message)) {
    if (field->options().GetExtension(v1::rule).neutral()) continue;
    const std::string key = absl::StrCat(prefix, field->name());
    if (field->message_type() == nullptr) {
      keys[key] = IsList(message, field)
                      ? absl::StrCat("[", absl::StrJoin(FormatList(message, field), ", "), "]")
                      : FormatScalar(message, field, 0);
    } else if (field->is_repeated()) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        const Message& item = reflection->GetRepeatedMessage(message, field, i);
        const std::string name = IsByName(field) ? NameOf(item) : absl::StrCat(i);
        CollectKeys(item, absl::StrCat(key, ".", name, "."), keys);
      }
    } else {
      const Message& child = reflection->GetMessage(message, field);
      if (field->containing_oneof() != nullptr && SetFields(child).empty()) keys[key] = "{}";
      CollectKeys(child, key + ".", keys);
    }
  }
}

}  // namespace

std::string WriteYaml(const Message& message) {
  YAML::Emitter out;
  Emit(message, out);
  return absl::StrCat(out.c_str(), "\n");
}

std::map<std::string, std::string> ResultKeys(const Message& message) {
  std::map<std::string, std::string> keys;
  CollectKeys(message, "", keys);
  return keys;
}

}  // namespace accrual

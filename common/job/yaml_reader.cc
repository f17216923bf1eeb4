#include "common/job/yaml_reader.h"

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <utf8_validity.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <span>
#include <sstream>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/yaml_text.h"
#include "proto/rule.pb.h"

namespace accrual {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

const v1::Rule& RuleOf(const Field* field) { return field->options().GetExtension(v1::rule); }

std::string Child(const std::string& key, std::string_view name) {
  return key.empty() ? std::string(name) : absl::StrCat(key, ".", name);
}

// The keys called `name` anywhere below `type`, outside of lists.
void FindKeys(const Descriptor* type, const std::string& key, std::string_view name,
              std::vector<std::string>& found) {
  for (int i = 0; i < type->field_count(); ++i) {
    const Field* field = type->field(i);
    if (field->name() == name) found.push_back(Child(key, name));
    if (field->message_type() != nullptr && !field->is_repeated()) {
      FindKeys(field->message_type(), Child(key, field->name()), name, found);
    }
  }
}

std::vector<std::string> KeysOf(const Descriptor* type) {
  std::vector<std::string> names;
  names.reserve(type->field_count());
  for (int i = 0; i < type->field_count(); ++i) names.emplace_back(type->field(i)->name());
  return names;
}

absl::Status CheckRange(double value, const v1::Rule& rule, std::string_view text) {
  const auto refuse = [&](std::string_view relation, double bound) {
    return BadInput("must be ", relation, " ",
                    std::abs(bound) < 1e15 && bound == std::round(bound)
                        ? absl::StrCat(std::llround(bound))
                        : absl::StrCat(bound),
                    ", not ", text);
  };
  if (rule.has_min() && value < rule.min()) return refuse("at least", rule.min());
  if (rule.has_above() && value <= rule.above()) return refuse("above", rule.above());
  if (rule.has_max() && value > rule.max()) return refuse("at most", rule.max());
  if (rule.has_below() && value >= rule.below()) return refuse("below", rule.below());
  return absl::OkStatus();
}

template <typename Integer>
absl::StatusOr<Integer> ParseInteger(const std::string& text, const v1::Rule& rule) {
  std::string expected = "a whole number";
  for (const v1::Rule::Word& word : rule.words()) {
    if (absl::AsciiStrToLower(text) == word.word()) return static_cast<Integer>(word.value());
    absl::StrAppend(&expected, " or '", word.word(), "'");
  }
  Integer value = 0;
  if (absl::SimpleAtoi(text, &value)) {
    RETURN_IF_ERROR(CheckRange(static_cast<double>(value), rule, text));
    return value;
  }
  if (!text.empty() && absl::c_all_of(text, absl::ascii_isdigit)) {
    return BadInput("must be at most ", std::numeric_limits<Integer>::max(), ", not ", text);
  }
  return BadInput("must be ", expected, ", not '", text, "'");
}

absl::StatusOr<double> ParseNumber(const std::string& text, const v1::Rule& rule) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !std::isfinite(value)) {
    return BadInput("must be a number such as 0.05 or 1e-3, not '", text, "'");
  }
  RETURN_IF_ERROR(CheckRange(value, rule, text));
  return value;
}

absl::StatusOr<int> ParseEnum(const std::string& text, const Field* field) {
  std::vector<std::string> names;
  for (int i = 0; i < field->enum_type()->value_count(); ++i) {
    names.push_back(absl::AsciiStrToLower(field->enum_type()->value(i)->name()));
    if (names.back() == absl::AsciiStrToLower(text)) return field->enum_type()->value(i)->number();
  }
  return BadInput("unknown value '", text, "'; ", Suggest(text, names));
}

absl::StatusOr<bool> ParseBool(const std::string& text) {
  bool value = false;
  if (YAML::convert<bool>::decode(YAML::Node(text), value)) return value;
  return BadInput("must be true or false, not '", text, "'");
}

absl::StatusOr<std::string> ParseString(const std::string& text) {
  if (text.empty()) return BadInput("must not be empty");
  if (!utf8_range::IsStructurallyValid(text)) return BadInput("is not UTF-8; save the file so");
  if (text != Printable(text)) return BadInput("must be one line, without control characters");
  return text;
}

absl::Status StoreScalar(const YAML::Node& node, const Field* field, Message& message) {
  if (!node.IsScalar()) return BadInput(node.IsNull() ? "needs a value" : "must be a single value");
  const auto store = [&](auto parsed, auto set, auto add) {
    if (parsed.ok()) {
      (message.GetReflection()->*(field->is_repeated() ? add : set))(&message, field, *parsed);
    }
    return parsed.status();
  };
  using StringSetter = void (Reflection::*)(Message*, const Field*, std::string) const;
  const std::string text = PlainNumber(node.Scalar());
  const v1::Rule& rule = RuleOf(field);
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return store(ParseInteger<int32_t>(text, rule), &Reflection::SetInt32, &Reflection::AddInt32);
    case Field::CPPTYPE_INT64:
      return store(ParseInteger<int64_t>(text, rule), &Reflection::SetInt64, &Reflection::AddInt64);
    case Field::CPPTYPE_DOUBLE:
      return store(ParseNumber(text, rule), &Reflection::SetDouble, &Reflection::AddDouble);
    case Field::CPPTYPE_BOOL:
      return store(ParseBool(text), &Reflection::SetBool, &Reflection::AddBool);
    case Field::CPPTYPE_ENUM:
      return store(ParseEnum(text, field), &Reflection::SetEnumValue, &Reflection::AddEnumValue);
    case Field::CPPTYPE_STRING:
      return store(ParseString(node.Scalar()), static_cast<StringSetter>(&Reflection::SetString),
                   &Reflection::AddString);
    default:
      return absl::InternalError("has a type that the reader does not know");
  }
}

class Reader {
 public:
  Reader(const std::string& file, const Descriptor* root) : locations_(file), root_(root) {}

  // Returns a copy of `node` with `value` at `path`. Nothing is changed in place, because an
  // alias may share the node with another key.
  absl::StatusOr<YAML::Node> Override(const YAML::Node& node, const std::string& key,
                                      std::span<const std::string> path, const YAML::Node& value) {
    if (path.empty()) {
      overridden_.insert(key);
      return value;
    }
    const std::string& name = path.front();
    if (node.IsSequence()) {
      size_t index = 0;
      if (!absl::SimpleAtoi(name, &index) || index >= node.size()) {
        return BadInput(key, " is a list; follow it with a number below ", node.size());
      }
      YAML::Node list(YAML::NodeType::Sequence);
      for (size_t i = 0; i < node.size(); ++i) {
        ASSIGN_OR_RETURN(const YAML::Node item,
                         i == index ? Override(node[i], Child(key, name), path.subspan(1), value)
                                    : absl::StatusOr<YAML::Node>(node[i]));
        if (i != index || !item.IsNull()) list.push_back(item);
      }
      return list;
    }
    YAML::Node map(YAML::NodeType::Map);
    YAML::Node name_node(name);
    YAML::Node old_value;
    for (const auto& entry : node.IsMap() ? node : YAML::Node(YAML::NodeType::Map)) {
      if (entry.first.Scalar() == name) {
        name_node.reset(entry.first);
        old_value.reset(entry.second);
      } else {
        map.force_insert(entry.first, entry.second);
      }
    }
    ASSIGN_OR_RETURN(const YAML::Node child,
                     Override(old_value, Child(key, name), path.subspan(1), value));
    if (!child.IsNull()) map.force_insert(name_node, child);
    return map;
  }

  absl::Status ReadMessage(const YAML::Node& node, const std::string& key, Message& message) {
    const Descriptor* type = message.GetDescriptor();
    if (type->oneof_decl_count() == 1) {
      // A choice, such as a layer: `name`, or `name: {arguments}`.
      if (node.IsScalar()) return ReadEntry(node, YAML::Node(), key, message);
      if (!node.IsMap() || node.size() != 1) {
        return Error(key, "must be one name with its arguments below it, as in ",
                     "'- linear: {out_features: 10}'; check the indentation");
      }
    }
    if (!node.IsMap() && !node.IsNull()) {
      const Field* word = node.IsScalar() ? type->FindFieldByName(node.Scalar()) : nullptr;
      if (word != nullptr && RuleOf(word).alone()) {
        message.GetReflection()->SetBool(&message, word, true);
        return absl::OkStatus();
      }
      return Error(
          key, "must be 'key: value' pairs, with keys from: ", absl::StrJoin(KeysOf(type), ", "));
    }
    std::set<std::string> seen;
    for (const auto& entry : node) {
      const std::string& name = entry.first.Scalar();
      if (!seen.insert(name).second) {
        Locate(Child(key, name), entry.first);
        return Error(Child(key, name), "is given twice; remove one");
      }
      RETURN_IF_ERROR(ReadEntry(entry.first, entry.second, key, message));
    }
    for (int i = 0; i < type->field_count(); ++i) {
      const Field* field = type->field(i);
      if (RuleOf(field).required() && !seen.contains(std::string(field->name()))) {
        return Error(Child(key, field->name()), "is missing; add it");
      }
    }
    return absl::OkStatus();
  }

  const KeyLocations& locations() const { return locations_; }

 private:
  template <typename... Parts>
  absl::Status Error(const std::string& key, const Parts&... parts) const {
    return BadInput(locations_.Describe(key), ": ", parts...);
  }

  void Locate(const std::string& key, const YAML::Node& node) {
    const bool overridden = absl::c_any_of(overridden_, [&](const std::string& prefix) {
      return key == prefix || key.starts_with(prefix + ".");
    });
    if (overridden) {
      locations_.Add(key, 0);
    } else if (!node.Mark().is_null()) {
      locations_.Add(key, node.Mark().line + 1);
    }
  }

  absl::Status ReadEntry(const YAML::Node& name_node, const YAML::Node& value,
                         const std::string& parent, Message& message) {
    const std::string& name = name_node.Scalar();
    const std::string key = Child(parent, name);
    Locate(key, name_node);
    const Field* field = message.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) return Error(key, "unknown key; ", Hint(name, message.GetDescriptor()));
    if (!field->is_repeated()) return ReadValue(value, key, field, message);
    if (RuleOf(field).by_name()) return ReadByName(value, key, field, message);

    // A single number stands for a list of one.
    if (!value.IsSequence()) {
      if (field->message_type() != nullptr) return Error(key, "must be a list of '- ' items");
      return ReadValue(value, key, field, message);
    }
    const v1::Rule& rule = RuleOf(field);
    if (value.size() == 0) return Error(key, "must not be empty");
    if (rule.has_max_items() && value.size() > rule.max_items()) {
      return Error(key, "takes at most ", rule.max_items(), " values, not ", value.size());
    }
    for (size_t i = 0; i < value.size(); ++i) {
      const std::string item = Child(key, absl::StrCat(i));
      Locate(item, value[i]);
      RETURN_IF_ERROR(ReadValue(value[i], item, field, message));
    }
    return absl::OkStatus();
  }

  // In the order of the names, so that the file's order does not make it another job.
  absl::Status ReadByName(const YAML::Node& node, const std::string& key, const Field* field,
                          Message& message) {
    if (!node.IsMap()) return Error(key, "must be 'name: {key: value}' pairs");
    std::map<std::string, YAML::Node> entries;
    for (const auto& entry : node) {
      const std::string item = Child(key, entry.first.Scalar());
      Locate(item, entry.first);
      ASSIGN_OR_RETURN(const std::string name,
                       Annotate(ParseString(entry.first.Scalar()), locations_.Describe(item)));
      if (!entries.emplace(name, entry.second).second)
        return Error(item, "is given twice; remove one");
    }
    const Field* name_field = field->message_type()->FindFieldByName("name");
    for (const auto& [name, value] : entries) {
      Message& item = *message.GetReflection()->AddMessage(&message, field);
      RETURN_IF_ERROR(ReadMessage(value, Child(key, name), item));
      if (item.GetReflection()->HasField(item, name_field))
        return Error(Child(Child(key, name), "name"), "is the key above it; remove it");
      item.GetReflection()->SetString(&item, name_field, name);
    }
    return absl::OkStatus();
  }

  absl::Status ReadValue(const YAML::Node& node, const std::string& key, const Field* field,
                         Message& message) {
    if (field->message_type() == nullptr) {
      return Annotate(StoreScalar(node, field, message), locations_.Describe(key));
    }
    const Reflection* reflection = message.GetReflection();
    return ReadMessage(node, key,
                       field->is_repeated() ? *reflection->AddMessage(&message, field)
                                            : *reflection->MutableMessage(&message, field));
  }

  std::string Hint(const std::string& name, const Descriptor* type) const {
    if (!name.empty() && absl::ascii_isdigit(name[0])) {
      return "write numbers with a decimal point, and lists in [brackets]";
    }
    if (name.find_first_of(":=") != std::string::npos) return "write 'key: value', with a space";
    std::vector<std::string> elsewhere;
    FindKeys(root_, "", name, elsewhere);
    std::string nearest = Suggest(name, KeysOf(type));
    if (elsewhere.empty() || nearest.ends_with('?')) return nearest;
    return absl::StrCat("did you mean '", elsewhere.front(), "'? Otherwise ", nearest);
  }

  KeyLocations locations_;
  const Descriptor* root_;
  std::set<std::string> overridden_;
};

// At a stray comma, yaml-cpp finds empty documents for ever. This throws instead.
class ProgressCheck : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(last_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "a stray character");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t,
                const std::string&) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

 private:
  int last_ = -1;
};

absl::StatusOr<YAML::Node> ParseDocument(const std::string& text, const std::string& file) {
  try {
    std::istringstream stream(text);
    ProgressCheck check;
    for (YAML::Parser parser(stream); parser.HandleNextDocument(check);) {
    }
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.empty()) return BadInput(file, ": is empty; start from a job in examples/");
    if (documents.size() > 1) return BadInput(file, ": holds several YAML documents; keep one");
    return documents.front();
  } catch (const YAML::Exception& error) {
    return BadInput(file, ":", error.mark.line + 1, ": not valid YAML: ", error.msg,
                    "; indent with spaces, close brackets, and quote a ${...} inside braces");
  }
}

}  // namespace

std::string KeyLocations::Describe(std::string_view key) const {
  if (key.empty()) return file_;
  for (std::string_view outer = key;; outer = outer.substr(0, outer.rfind('.'))) {
    if (const auto found = lines_.find(outer); found != lines_.end()) {
      if (found->second == 0) return absl::StrCat("--set ", key);
      return absl::StrCat(file_, ":", found->second, ": ", key);
    }
    if (outer.find('.') == std::string_view::npos) return absl::StrCat(file_, ": ", key);
  }
}

absl::StatusOr<KeyLocations> ReadYaml(const std::string& text, const std::string& file,
                                      const std::vector<std::string>& overrides, Message& message) {
  Reader reader(file, message.GetDescriptor());
  ASSIGN_OR_RETURN(YAML::Node root, ParseDocument(PlainYaml(text), file));
  for (const std::string& assignment : overrides) {
    const size_t equals = assignment.find('=');
    const std::vector<std::string> path = absl::StrSplit(assignment.substr(0, equals), '.');
    if (equals == std::string::npos || equals + 1 == assignment.size() ||
        absl::c_linear_search(path, "")) {
      return BadInput("--set ", assignment, ": write dotted.key=value, as in training.epochs=5");
    }
    try {
      const YAML::Node value = YAML::Load(PlainSpaces(assignment.substr(equals + 1)));
      ASSIGN_OR_RETURN(const YAML::Node changed,
                       Annotate(reader.Override(root, "", path, value), "--set " + assignment));
      root.reset(changed);
    } catch (const YAML::Exception& error) {
      return BadInput("--set ", assignment, ": the value is not valid YAML: ", error.msg);
    }
  }
  RETURN_IF_ERROR(reader.ReadMessage(root, "", message));
  return reader.locations();
}

}  // namespace accrual
